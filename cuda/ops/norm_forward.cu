// Layer norm and RMS norm, forward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/norm_variant.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/tile_moments.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct NormForwardOp {
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Summaries = std::tuple<Moments<Real>>;
  enum { kX, kStreams };
  static constexpr int kMinPacks = 1;
  static constexpr int kMaxPacks = sizeof(Real) == 8 ? 1 : Variant::kGeneral ? 3 : 4;
  static constexpr int kTiledPacks = kMaxPacks;

  NormForward norm;
  Real epsilon;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    const bool centered = Variant::centered(norm.centered);
    const Held bias = Variant::kHasBias ? walk.columns(norm.affine.bias) : Held{};
    const Held scale = scale_columns<Real>(walk, norm.affine);
    const Count<Real> count(walk.tile_size());
    const RowWriter<Real, 4> stats(walk, {norm.stats.mean.data, norm.stats.correction.data,
                                          norm.stats.rstd.data, norm.variance.data});

    while (walk.next_row()) {
      Held x = walk.read(kX);
      Moments<Real> moments;
      if (!walk.summarize(moments, [&] { return tile_moments(walk, x, centered, count); }))
        continue;
      const Real rstd = moments.rstd(epsilon);
      stats.write(walk, {moments.mean, moments.correction, rstd, moments.variance()});
      if (Variant::kGeneral && !norm.y) continue;

      const Real shift = -moments.correction * rstd;
      Held y;
      unrolled<Held::kSize>([&](int i) {
        const Real normalised =
            centered || Variant::kGeneral ? fma(x[i] - moments.mean, rstd, shift) : x[i] * rstd;
        y[i] = fma(normalised, scale[i], bias[i]);
      });
      if (Variant::kGeneral && norm.affine.activation != Activation::kNone) {
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          unrolled<Held::kSize>([&](int i) { y[i] = function.value(y[i]); });
        });
      }
      walk.write(norm.y, y);
    }
  }
};

}  // namespace

void run(const NormForward& norm, Workspace workspace, Stream stream) {
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = {&norm.x, 1},
                   .results = {&norm.y, 1},
                   .sums = {},
                   .summaries = 1,
                   .tuning = kForwardTuning};
  with_norm_variant(norm, norm.y && norm.y.dtype == norm.x.dtype, [&]<typename Variant>(Variant) {
    const auto epsilon = static_cast<typename Variant::Real>(norm.epsilon);
    run_rows(NormForwardOp<Variant>{norm, epsilon}, job, workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
