// Layer norm and RMS norm, backward, into whatever an operation emits.
#pragma once

#include "cuda/engine/rows.cuh"
#include "cuda/ops/norm_variant.cuh"

namespace jaxnorm::gpu {

template <typename Variant>
struct NormGradient {
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Sums = NormGradientSums<Real>;
  using Summaries = std::tuple<Sums>;
  enum { kX, kDy, kNormStreams };
  static constexpr bool kGeneral = Variant::kGeneral;

  NormBackward norm;
  bool emits;  // False if only the gradients of scale and bias are wanted.
  Real per_column;

  NormGradient(const NormBackward& norm, bool emits)
      : norm(norm), emits(emits), per_column(1 / static_cast<Real>(norm.layout.width)) {}

  // `emit(dx)` takes each row's gradient.
  template <typename Walk, typename Emit>
  JAXNORM_DEVICE void pull_back(Walk& walk, Emit emit) const {
    using Held = typename Walk::Held;
    const bool centered = Variant::centered(norm.centered);
    RowReader<Walk, Real, 3> saved(
        walk, {norm.stats.rstd.data, norm.stats.mean.data, norm.stats.correction.data});
    const bool activated = kGeneral && norm.affine.activation != Activation::kNone;
    const Held bias = activated ? walk.columns(norm.affine.bias) : Held{};
    const Held scale = walk.factors(norm.affine.scale, norm.affine.scale_offset);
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
      if (kGeneral && !emits) continue;

      Sums sums;
      if (!walk.summarize(sums, [&] { return pooled_sums(walk, g, normalised, centered); }))
        continue;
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
      emit(g);
    }
    walk.store_sum(NormBackward::kDscale, dscale);
    if (Variant::kHasBias) walk.store_sum(NormBackward::kDbias, dbias);
  }

 private:
  template <typename Walk, typename Held>
  JAXNORM_DEVICE static Sums pooled_sums(Walk& walk, const Held& g, const Held& normalised,
                                         bool centered) {
    Sums chain[2];  // Two chains halve the latency.
    unrolled<Held::kSize>([&](int i) {
      chain[i % 2] = {chain[i % 2].g + g[i], fma(g[i], normalised[i], chain[i % 2].g_normalised)};
    });
    Sums sums = merge(chain[0], chain[1]);
    if (centered) {
      walk.team().sum_both(sums.g, sums.g_normalised);
    } else {
      sums = {0, walk.team().sum(sums.g_normalised)};
    }
    return walk.pool(sums);
  }
};

// Whether the norm's own operands and results allow a specialised variant.
inline bool is_usual(const NormBackward& norm) {
  return norm.dy && !norm.dmean && !norm.dvariance &&
         (norm.centered || !norm.sums[NormBackward::kDbias]);
}

}  // namespace jaxnorm::gpu
