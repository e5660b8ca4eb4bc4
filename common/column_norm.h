// Norms on the column engines, as the back ends receive them, and what they compute once for each
// channel or group. Every buffer has been checked.
#pragma once

#include "common/column_layout.h"
#include "common/moments.h"
#include "common/norm.h"

namespace jaxnorm {

enum class ColumnNorm {
  kGroups,  // With the statistics of each group. Without y, these are the moments.
  kGiven,   // With statistics that are operands.
  // Over `before` alone, along which their parameters vary.
  kInnerLayer,
  kInnerRms,
};

// y = activation(normalised * (scale_offset + scale) + bias + shortcut)
struct ColumnInput {
  ColumnLayout layout;
  ColumnNorm kind;
  Buffer x;
  Table scale;  // When absent, the whole factor is 1.
  Table bias;
  double scale_offset;
  Activation activation;
  Buffer shortcut;
  // Of each group, unless they are being measured.
  Table mean;
  Table correction;
  Table rstd;  // When absent, 1.

  JAXNORM_INLINE bool centered() const { return kind != ColumnNorm::kInnerRms; }
  JAXNORM_INLINE bool is_given() const { return kind == ColumnNorm::kGiven; }
  JAXNORM_INLINE bool is_inner() const { return kind >= ColumnNorm::kInnerLayer; }

  template <typename Real>
  JAXNORM_INLINE Real factor_of(Table::Entry<Real> entry) const {
    return scale ? scale.value_of(entry) + static_cast<Real>(scale_offset) : 1;
  }
  // `index` is a channel, or for an inner norm a row.
  template <typename Real>
  JAXNORM_INLINE Real factor_at(int64_t outer, int64_t index) const {
    return factor_of(scale.load<Real>(outer, index));
  }
};

// All that a channel reads besides its values. On a GPU each load queues behind the copies of the
// rows, so these are all issued at once, and converted only when they are needed.
template <typename Real>
struct ChannelOperands {
  Table::Entry<Real> scale{}, bias{};
  Real mean = 0, correction = 0, rstd = 0;

  ChannelOperands() = default;

  JAXNORM_INLINE ChannelOperands(const ColumnInput& in, int64_t outer, int64_t channel,
                                 int64_t group, bool has_stats = true) {
    if (has_stats) {
      mean = in.mean.real_at<Real>(outer, group);
      correction = in.correction.real_at<Real>(outer, group);
      rstd = in.rstd.real_at<Real>(outer, group, 1);
    }
    if (in.is_inner()) return;
    scale = in.scale.load<Real>(outer, channel);
    bias = in.bias.load<Real>(outer, channel);
  }

  JAXNORM_INLINE void set_stats(Moments<Real> moments, Real epsilon) {
    mean = moments.mean;
    correction = moments.correction;
    rstd = moments.rstd(epsilon);
  }
};

// A channel's z = (x - mean) * rstd * scale + bias. The mean's correction is part of this bias.
// For an inner norm, z is the normalised value.
template <typename Real>
struct ChannelCoefficients {
  Real mean = 0;
  Real rstd = 0;
  Real shift = 0;  // normalised = (x - mean) * rstd + shift
  Real scale = 1;
  Real bias = 0;

  ChannelCoefficients() = default;

  JAXNORM_INLINE ChannelCoefficients(const ColumnInput& in, const ChannelOperands<Real>& operands)
      : mean(operands.mean),
        rstd(operands.rstd),
        shift(-operands.correction * rstd),
        scale(in.is_inner() ? 1 : in.factor_of(operands.scale)),
        bias(in.bias.value_of(operands.bias) + shift * scale) {}

  // Going forward, z = (x * prescale - mean * prescale) * slope + bias. The prescale is a power of
  // two. It keeps the difference from overflowing and, if the deviation `is_huge`, the slope from
  // underflowing.
  JAXNORM_INLINE bool is_huge() const { return rstd < Real{0x1p-64}; }
  JAXNORM_INLINE static Real prescale(bool huge) { return huge ? 0x1p-32f : 0.5f; }
  JAXNORM_INLINE Real slope(bool huge) const { return rstd * (huge ? 0x1p32f : 2) * scale; }
};

struct ColumnNormForward {
  ColumnInput in;
  double epsilon;
  Buffer y;
  Buffer variance;
  SavedStats stats;

  template <typename Real>
  JAXNORM_INLINE void close_group(int64_t outer, int64_t group, Moments<Real> moments) const {
    const int64_t index = outer * in.layout.groups + group;
    if (stats.mean) stats.mean.as<Real>()[index] = moments.mean;
    if (stats.correction) stats.correction.as<Real>()[index] = moments.correction;
    if (stats.rstd) stats.rstd.as<Real>()[index] = moments.rstd(epsilon);
    if (variance) variance.as<Real>()[index] = moments.variance();
  }
};

struct ColumnNormBackward {
  ColumnInput in;
  Buffer dy;
  Table dmean;
  Table dvariance;
  // With given statistics, dx gains rstd * (dshift + normalised * dstretch).
  Table dshift;
  Table dstretch;
  Buffer dx;
  Buffer dshortcut;
  Buffer dscale;  // For each outer index.
  Buffer dbias;

  JAXNORM_INLINE bool reduces() const { return !in.is_given() || dscale || dbias; }
  // Where it does not, an infinite x must not reach dx, even times 0.
  JAXNORM_INLINE bool dx_depends_on_x() const { return !in.is_given() || dstretch; }
  // Whether a pass follows the summaries. With given statistics, nothing has to wait for them.
  JAXNORM_INLINE bool applies() const {
    return !in.is_given() && (dx || dshortcut || in.is_inner());
  }

  // From the sums of dz and of dz * normalised, to those of g = dz * scale.
  template <typename Real>
  JAXNORM_INLINE NormGradientSums<Real> close_channel(int64_t outer, int64_t channel,
                                                      NormGradientSums<Real> sums,
                                                      bool stores) const {
    const Real scale = in.is_inner() ? 1 : in.factor_at<Real>(outer, channel);
    return close_channel(outer, channel, sums, stores, scale);
  }

  template <typename Real>
  JAXNORM_INLINE NormGradientSums<Real> close_channel(int64_t outer, int64_t channel,
                                                      NormGradientSums<Real> sums, bool stores,
                                                      Real scale) const {
    if (in.is_inner()) return {in.centered() ? sums.g : 0, sums.g_normalized};
    const int64_t index = outer * in.layout.channels() + channel;
    if (stores && dbias) dbias.as<Real>()[index] = sums.g;
    if (stores && dscale) dscale.as<Real>()[index] = sums.g_normalized;
    return {sums.g * scale, sums.g_normalized * scale};
  }

  // dx = g * rstd + (x - mean) * rstd * slope + shift
  template <bool kWithStatsCotangents = true, typename Real>
  JAXNORM_INLINE GradientCoefficients<Real> gradient_coefficients(
      int64_t outer, int64_t group, const ChannelCoefficients<Real>& channel,
      NormGradientSums<Real> sums, Real per_value) const {
    GradientCoefficients<Real> of_dx(sums, channel.rstd, per_value);
    if constexpr (kWithStatsCotangents) {
      const Real of_variance = dvariance.real_at<Real>(outer, group);
      const Real of_mean = dmean.real_at<Real>(outer, group);
      const Real of_stretch = dstretch.real_at<Real>(outer, group);
      const Real of_shift = dshift.real_at<Real>(outer, group);
      if (dvariance) of_dx.slope += 2 * per_value * of_variance / channel.rstd;
      if (dmean) of_dx.shift += per_value * of_mean;
      if (dstretch) of_dx.slope += channel.rstd * of_stretch;
      if (dshift) of_dx.shift += channel.rstd * of_shift;
    }
    if (!kWithStatsCotangents || dx_depends_on_x()) of_dx.shift += channel.shift * of_dx.slope;
    return of_dx;
  }
};

}  // namespace jaxnorm
