// RMS norm with a gate before or after it, backward.
#include "cuda/ops/norm_backward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct GatedNormBackwardOp : NormGradient<Variant> {
  using Problem = GatedNormBackward;
  using Real = typename Variant::Real;
  enum { kX, kDy, kGate, kInputs };
  static constexpr RowTraits kTraits{.types = Variant::Types::kClass,
                                     .max_packs = max_packs<typename Variant::Types>(2, 1),
                                     .quads = false};

  NormGate gate;
  Buffer dgate;

  JAXNORM_INLINE ParameterList<2> parameters() const {
    return {&this->norm.affine.scale, &this->norm.affine.bias};
  }

  template <WalkingRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const auto [scale, bias] = ColumnParameter::all_of(*this);
    typename NormGradient<Variant>::template Walk<Rows> walk(*this, rows, scale, bias);
    while (rows.next_row()) {
      // The gate multiplies x if it is first, and otherwise dy. Its gradient is `slope` times the
      // product's cotangent in the one case, and times y in the other.
      const Fragment factor = rows.read(gate.is_first ? kX : kDy);
      Fragment opened = rows.read(kGate), slope;
      Activations<Math<Real>>::with(gate.activation, [&](auto function) {
        unrolled<Fragment::kSize>([&](int i) {
          slope[i] = function.pull_back(opened[i], factor[i]);
          opened[i] = function.value(opened[i]);
        });
      });
      const auto load_x = [&] { return gate.is_first ? factor.times(opened) : rows.read(kX); };
      const auto load_dy = [&](auto y) {
        if (gate.is_first) return rows.read(kDy);
        unrolled<Fragment::kSize>([&](int i) { slope[i] *= y(i); });
        return factor.times(opened);
      };
      walk.pull_back(rows, load_x, load_dy, [&](Fragment& dx) {
        if (gate.is_first) {
          slope = slope.times(dx);
          dx = dx.times(opened);
        }
        if (this->norm.dx) rows.write(this->norm.dx, dx);
        if (dgate) rows.write(dgate, slope);
      });
    }
    walk.store_sums(rows);
  }
};

}  // namespace

void run(const GatedNormBackward& fused, Workspace workspace, Stream stream) {
  const NormBackward& norm = fused.norm;
  const Buffer inputs[] = {norm.x, norm.dy, fused.gate.values}, results[] = {norm.dx, fused.dgate};
  const RowJob job{.op = RowOp::kGatedNormBackward,
                   .layout = norm.layout,
                   .dtype = norm.x.dtype,
                   .inputs = inputs,
                   .results = results,
                   .sums = norm.sums,
                   .summaries = 1};
  with_rms_variant({norm.x, norm.dy, fused.gate.values}, [&]<typename Variant>(Variant) {
    run_rows(GatedNormBackwardOp<Variant>{{norm, true}, fused.gate, fused.dgate}, job, workspace,
             stream);
  });
}

}  // namespace jaxnorm::gpu
