// Layer norm and RMS norm, backward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/norm_variant.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct NormBackwardOp {
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Sums = NormGradientSums<Real>;
  using Summaries = std::tuple<Sums>;
  enum { kX, kDy, kStreams };
  static constexpr bool kGeneral = Variant::kGeneral;
  static constexpr int kMinPacks = 1;
  static constexpr int kMaxPacks = sizeof(Real) == 8 ? 1 : kGeneral ? 2 : 3;
  static constexpr int kTiledPacks = lesser(kMaxPacks, 2);

  NormBackward norm;
  Real per_column;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    const bool centered = Variant::centered(norm.centered);
    RowReader<Real, 3> saved(
        walk, {norm.stats.rstd.data, norm.stats.mean.data, norm.stats.correction.data});
    const bool activated = kGeneral && norm.affine.activation != Activation::kNone;
    const Held bias = activated ? walk.columns(norm.affine.bias) : Held{};
    const Held scale = scale_columns<Real>(walk, norm.affine);
    Held dscale{}, dbias{};

    while (walk.next_row()) {
      const auto stats = saved.read(walk);
      const Real rstd = stats[0], mean = stats[1], shift = -stats[2] * rstd;
      Held normalised = walk.read(kX);
      unrolled<Held::kSize>([&](int i) {
        normalised[i] =
            centered || kGeneral ? fma(normalised[i] - mean, rstd, shift) : normalised[i] * rstd;
      });

      Held g = !kGeneral || norm.dy ? walk.read(kDy) : Held{};
      if (activated) {
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          unrolled<Held::kSize>([&](int i) {
            g[i] = function.pull_back(fma(normalised[i], scale[i], bias[i]), g[i]);
          });
        });
      }
      unrolled<Held::kSize>([&](int i) {
        dscale[i] = fma(g[i], normalised[i], dscale[i]);
        dbias[i] += g[i];
        g[i] *= scale[i];
      });
      if (kGeneral && !norm.dx) continue;

      Sums sums;
      if (!walk.summarize(sums, [&] { return tile_sums(walk, g, normalised, centered); })) continue;
      NormGradientLine<Real> line(sums, rstd, per_column);
      if (kGeneral && walk.has_row()) line.add_stats_cotangents(norm, walk.row(), rstd, per_column);
      if constexpr (Variant::kHasBias && Held::kSize > 2 * kPackSize) {
        // Beside two sums, registers cannot also keep g.
        compiler_fence();
        g = walk.read(kDy);
        unrolled<Held::kSize>([&](int i) { g[i] *= scale[i]; });
      }
      unrolled<Held::kSize>(
          [&](int i) { g[i] = fma(normalised[i], line.slope, fma(g[i], rstd, line.shift)); });
      walk.write(norm.dx, g);
    }
    walk.store_sum(NormBackward::kDscale, dscale);
    if (Variant::kHasBias) walk.store_sum(NormBackward::kDbias, dbias);
  }

  template <typename Walk, typename Held>
  JAXNORM_DEVICE static Sums tile_sums(Walk& walk, const Held& g, const Held& normalised,
                                       bool centered) {
    Sums chain[2];  // Two chains halve the latency.
    unrolled<Held::kSize>([&](int i) {
      chain[i % 2] = {chain[i % 2].g + g[i], fma(g[i], normalised[i], chain[i % 2].g_normalised)};
    });
    Sums sums = merge(chain[0], chain[1]);
    if (!centered) return {0, walk.team().sum(sums.g_normalised)};
    walk.team().sum_both(sums.g, sums.g_normalised);
    return sums;
  }
};

}  // namespace

void run(const NormBackward& norm, Workspace workspace, Stream stream) {
  const Buffer streams[] = {norm.x, norm.dy};
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = streams,
                   .results = {&norm.dx, 1},
                   .sums = norm.sums,
                   .summaries = norm.dx ? 1 : 0,
                   .tuning = kBackwardTuning};
  const bool plain = norm.dx && norm.dy && norm.dy.dtype == norm.x.dtype && !norm.dmean &&
                     !norm.dvariance && (norm.centered || !norm.sums[NormBackward::kDbias]);
  with_norm_variant(norm, plain, [&]<typename Variant>(Variant) {
    const auto per_column = 1 / static_cast<typename Variant::Real>(norm.layout.width);
    run_rows(NormBackwardOp<Variant>{norm, per_column}, job, workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
