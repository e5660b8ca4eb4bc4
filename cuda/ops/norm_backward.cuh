// Layer norm and RMS norm, backward, between an operation's cotangent loader and its emitter.
#pragma once

#include "cuda/ops/norm_variant.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {

template <typename Variant>
struct NormGradient {
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Sums = NormGradientSums<Real>;
  using Summaries = std::tuple<Sums>;
  enum { kX, kDy, kNormInputs };
  static constexpr bool kGeneral = Variant::kGeneral;

  NormBackward norm;
  bool emits;  // False if only the gradients of scale and bias are wanted.
  Real per_column;

  NormGradient(const NormBackward& norm, bool emits)
      : norm(norm), emits(emits), per_column(1 / static_cast<Real>(norm.layout.width)) {}

  // The loader of a cotangent that is in memory.
  template <WalkingRows Rows>
  JAXNORM_DEVICE static auto stored_dy(const Rows& rows) {
    return [&]() JAXNORM_INLINE_LAMBDA { return rows.read(kDy); };
  }

  // `load_dy()` gives the cotangent of the current row's y, and `emit(dx)` takes its gradient.
  template <WalkingRows Rows, typename LoadDy, typename Emit>
  JAXNORM_DEVICE void pull_back(Rows& rows, ColumnParameter scales, ColumnParameter biases,
                                LoadDy load_dy, Emit emit) const {
    using Fragment = typename Rows::Fragment;
    const bool centered = Variant::centered(norm.centered);
    RowReader<Rows, Real, 3> saved(
        rows, {norm.stats.rstd.data, norm.stats.mean.data, norm.stats.correction.data});
    const bool activated = kGeneral && norm.affine.activation != Activation::kNone;
    const Fragment bias = activated ? rows.columns(biases) : Fragment{};
    const Fragment scale = rows.factors(scales, norm.affine.scale_offset);
    Fragment dscale{}, dbias{};

    while (rows.next_row()) {
      const auto stats = saved.read(rows);
      const Real rstd = stats[0], mean = stats[1];
      // With a mean this many deviations from 0, the zeros outside the row would normalise to
      // infinity and spoil the sums. Only a constant row has such a mean, and its values normalise
      // to 0 with any factor.
      const bool is_constant = abs(mean * rstd) > Real{0x1p100};
      const Standardizer<Real> standardize(mean, stats[2], is_constant ? 0 : rstd);
      Fragment normalized = rows.read(kX);
      unrolled<Fragment::kSize>([&](int i) {
        normalized[i] = centered || kGeneral ? standardize(normalized[i]) : normalized[i] * rstd;
      });

      Fragment g = !kGeneral || norm.dy ? load_dy() : Fragment{};
      if (activated) {
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          unrolled<Fragment::kSize>([&](int i) {
            g[i] = function.pull_back(fma(normalized[i], scale[i], bias[i]), g[i]);
          });
        });
      }
      unrolled<Fragment::kSize>([&](int i) {
        dscale[i] = fma(g[i], normalized[i], dscale[i]);
        dbias[i] += g[i];
        g[i] *= scale[i];
      });
      if (kGeneral && !emits) continue;

      Sums sums;
      if (!rows.reduce(sums, [&] { return cluster_sums(rows, g, normalized, centered); })) continue;
      GradientCoefficients<Real> of_dx(sums, rstd, per_column);
      if (kGeneral && rows.has_row())
        of_dx.add_stats_cotangents(norm, rows.row(), rstd, per_column);
      if constexpr (Variant::kHasBias && Fragment::kSize > 2 * kPackSize) {
        // With two column sums in registers, g would spill. It is read again from shared memory.
        compiler_fence();
        g = load_dy();
        unrolled<Fragment::kSize>([&](int i) { g[i] *= scale[i]; });
      }
      unrolled<Fragment::kSize>(
          [&](int i) { g[i] = fma(normalized[i], of_dx.slope, fma(g[i], rstd, of_dx.shift)); });
      emit(g);
    }
    rows.store_sum(NormBackward::kDscale, dscale);
    if (Variant::kHasBias) rows.store_sum(NormBackward::kDbias, dbias);
  }

 private:
  template <typename Rows, typename Fragment>
  JAXNORM_DEVICE static Sums cluster_sums(Rows& rows, const Fragment& g, const Fragment& normalized,
                                          bool centered) {
    Sums chain[2];  // Two chains halve the latency.
    unrolled<Fragment::kSize>([&](int i) {
      chain[i % 2] = {chain[i % 2].g + g[i], fma(g[i], normalized[i], chain[i % 2].g_normalized)};
    });
    Sums sums = merge(chain[0], chain[1]);
    if (centered) {
      rows.team().sum_both(sums.g, sums.g_normalized);
    } else {
      sums = {0, rows.team().sum(sums.g_normalized)};
    }
    return rows.reduce_cluster(sums);
  }
};

// Whether the norm's own operands and results allow a specialized variant.
inline bool suits_specialized(const NormBackward& norm) {
  return norm.dy && !norm.dmean && !norm.dvariance &&
         (norm.centered || !norm.sums[NormBackward::kDbias]);
}

}  // namespace jaxnorm::gpu
