// Gated activations, forward.
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct GateForwardOp {
  using Problem = GateForward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kUp, kInputs };
  static constexpr RowTraits kTraits{
      .types = Types::kClass, .max_packs = max_packs<Types>(2, 1), .quads = false, .pitched = true};

  GateForward forward;

  JAXNORM_INLINE ParameterList<2> parameters() const {
    return {&forward.gate.x_bias, &forward.gate.up_bias};
  }

  template <FullRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const auto [x_biases, up_biases] = ColumnParameter::all_of(*this);
    const Fragment x_bias = rows.columns(x_biases), up_bias = rows.columns(up_biases);
    while (rows.next_row()) {
      const Fragment x = rows.read(kX), up = rows.read(kUp);
      Fragment y;
      Activations<Math<Real>>::with(forward.gate.activation, [&](auto function) {
        unrolled<Fragment::kSize>(
            [&](int i) { y[i] = function.value(x[i] + x_bias[i]) * (up[i] + up_bias[i]); });
      });
      rows.write(forward.y, y);
    }
  }
};

}  // namespace

void run(const GateForward& forward, Workspace workspace, Stream stream) {
  const Gate& gate = forward.gate;
  const Buffer inputs[] = {gate.x, gate.up};
  const RowJob job{.op = RowOp::kGateForward,
                   .layout = gate.layout,
                   .dtype = gate.x.dtype,
                   .inputs = inputs,
                   .results = {&forward.y, 1}};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(GateForwardOp<Types>{forward}, job, workspace, stream);
  };
  with_types({gate.x, gate.up, forward.y}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
