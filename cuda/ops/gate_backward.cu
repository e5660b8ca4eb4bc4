// Gated activations, backward.
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

// Biases and their sums take four fragments, so the usual call without them has kernels of its own.
template <typename StoredTypes, bool kHasBias>
struct GateBackwardOp {
  using Problem = GateBackward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kUp, kDy, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(kHasBias ? 1 : 2, 1),
                                     .quads = false,
                                     .pitched = true};

  GateBackward backward;

  JAXNORM_INLINE ParameterList<2> parameters() const {
    return {&backward.gate.x_bias, &backward.gate.up_bias};
  }

  template <FullRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const auto [x_biases, up_biases] = ColumnParameter::all_of(*this);
    const Fragment x_bias = columns_if<kHasBias>(rows, x_biases),
                   up_bias = columns_if<kHasBias>(rows, up_biases);
    Fragment dx_bias{}, dup_bias{};
    while (rows.next_row()) {
      Fragment x = rows.read(kX), up = rows.read(kUp), dx, dup;
      const Fragment dy = rows.read(kDy);
      if (kHasBias) {
        unrolled<Fragment::kSize>([&](int i) {
          x[i] += x_bias[i];
          up[i] += up_bias[i];
        });
      }
      Activations<Math<Real>>::with(backward.gate.activation, [&](auto function) {
        unrolled<Fragment::kSize>([&](int i) {
          dx[i] = function.pull_back(x[i], dy[i] * up[i]);
          dup[i] = dy[i] * function.value(x[i]);
        });
      });
      unrolled<Fragment::kSize>([&](int i) {
        dx_bias[i] += dx[i];
        dup_bias[i] += dup[i];
      });
      if (backward.dx) rows.write(backward.dx, dx);
      if (backward.dup) rows.write(backward.dup, dup);
    }
    if constexpr (kHasBias) {
      rows.store_sum(GateBackward::kDxBias, dx_bias);
      rows.store_sum(GateBackward::kDupBias, dup_bias);
    }
  }
};

}  // namespace

void run(const GateBackward& backward, Workspace workspace, Stream stream) {
  const Gate& gate = backward.gate;
  const Buffer inputs[] = {gate.x, gate.up, backward.dy}, results[] = {backward.dx, backward.dup};
  const RowJob job{.op = RowOp::kGateBackward,
                   .layout = gate.layout,
                   .dtype = gate.x.dtype,
                   .inputs = inputs,
                   .results = results,
                   .sums = backward.sums};
  const auto with_bias = [&]<typename Types>(Types) {
    run_rows(GateBackwardOp<Types, true>{backward}, job, workspace, stream);
  };
  with_types(
      {gate.x, gate.up, backward.dy}, true,
      [&]<typename Types>(Types types) {
        if (gate.x_bias || gate.up_bias || job.has_sums()) return with_bias(types);
        run_rows(GateBackwardOp<Types, false>{backward}, job, workspace, stream);
      },
      with_bias);
}

}  // namespace jaxnorm::gpu
