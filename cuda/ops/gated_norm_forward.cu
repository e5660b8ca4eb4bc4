// RMS norm with a gate before or after it, forward.
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct GatedNormForwardOp : Normalizer<Variant> {
  using Problem = GatedNormForward;
  using Real = typename Variant::Real;
  enum { kX, kGate, kInputs };
  static constexpr RowTraits kTraits{.types = Variant::Types::kClass,
                                     .max_packs = max_packs<typename Variant::Types>(2, 2),
                                     .quads = false};

  NormGate gate;

  JAXNORM_INLINE ParameterList<2> parameters() const {
    return {&this->norm.affine.scale, &this->norm.affine.bias};
  }

  template <BasicRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const auto [scale, bias] = ColumnParameter::all_of(*this);
    this->prepare(rows, scale, bias, [&](auto normalize) {
      while (rows.next_row()) {
        Fragment x = rows.read(kX), opened = rows.read(kGate);
        Activations<Math<Real>>::with(gate.activation, [&](auto function) {
          unrolled<Fragment::kSize>([&](int i) { opened[i] = function.value(opened[i]); });
        });
        if (gate.is_first) x = x.times(opened);
        normalize(x, [&](Fragment& y) {
          if (!gate.is_first) y = y.times(opened);
          if (this->norm.y) rows.write(this->norm.y, y);
        });
      }
    });
  }
};

}  // namespace

void run(const GatedNormForward& fused, Workspace workspace, Stream stream) {
  const NormForward& norm = fused.norm;
  const Buffer inputs[] = {norm.x, fused.gate.values};
  const RowJob job{.op = RowOp::kGatedNormForward,
                   .layout = norm.layout,
                   .dtype = norm.x.dtype,
                   .inputs = inputs,
                   .results = {&norm.y, 1},
                   .summaries = 1};
  with_rms_variant({norm.x, fused.gate.values, norm.y}, [&]<typename Variant>(Variant) {
    run_rows(GatedNormForwardOp<Variant>{Normalizer<Variant>(norm), fused.gate}, job, workspace,
             stream);
  });
}

}  // namespace jaxnorm::gpu
