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

  // `index` is a channel, or for an inner norm a row.
  template <typename Real>
  JAXNORM_INLINE Real factor_at(int64_t outer, int64_t index) const {
    return scale ? scale.at<Real>(outer, index) + static_cast<Real>(scale_offset) : 1;
  }
};

// A channel's z = (x - mean) * rstd * scale + bias. The mean's correction is part of this bias.
// For an inner norm, z is the normalised value.
template <typename Real>
struct ChannelLine {
  Real mean = 0;
  Real rstd = 0;
  Real scale = 1;
  Real bias = 0;
  Real shift = 0;  // normalised = (x - mean) * rstd + shift

  ChannelLine() = default;

  JAXNORM_INLINE ChannelLine(const ColumnInput& in, int64_t outer, int64_t channel) {
    if (in.is_inner()) return;
    scale = in.factor_at<Real>(outer, channel);
    bias = in.bias.at<Real>(outer, channel);
  }

  JAXNORM_INLINE void set_stats(Real new_mean, Real correction, Real new_rstd) {
    mean = new_mean;
    rstd = new_rstd;
    shift = -correction * rstd;
    bias += shift * scale;
  }

  JAXNORM_INLINE void read_stats(const ColumnInput& in, int64_t outer, int64_t group) {
    set_stats(in.mean.at<Real>(outer, group), in.correction.at<Real>(outer, group),
              in.rstd.at<Real>(outer, group, 1));
  }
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

  JAXNORM_INLINE bool summarizes() const { return !in.is_given() || dscale || dbias; }
  // Whether a pass follows the summaries. With given statistics, nothing has to wait for them.
  JAXNORM_INLINE bool applies() const {
    return !in.is_given() && (dx || dshortcut || in.is_inner());
  }

  // From the sums of dz and of dz * normalised, to those of g = dz * scale.
  template <typename Real>
  JAXNORM_INLINE NormGradientSums<Real> close_channel(int64_t outer, int64_t channel,
                                                      NormGradientSums<Real> sums,
                                                      bool stores) const {
    if (in.is_inner()) return {in.centered() ? sums.g : 0, sums.g_normalised};
    const int64_t index = outer * in.layout.channels() + channel;
    if (stores && dbias) dbias.as<Real>()[index] = sums.g;
    if (stores && dscale) dscale.as<Real>()[index] = sums.g_normalised;
    const Real scale = in.factor_at<Real>(outer, channel);
    return {sums.g * scale, sums.g_normalised * scale};
  }

  // dx = g * rstd + (x - mean) * rstd * slope + shift
  template <typename Real>
  JAXNORM_INLINE NormGradientLine<Real> line_of(int64_t outer, int64_t group,
                                                const ChannelLine<Real>& channel,
                                                NormGradientSums<Real> sums) const {
    const Real rstd = channel.rstd;
    const Real per_value = 1 / static_cast<Real>(in.layout.per_channel() * in.layout.members);
    NormGradientLine<Real> line(sums, rstd, per_value);
    if (dvariance) line.slope += 2 * per_value * dvariance.at<Real>(outer, group) / rstd;
    if (dmean) line.shift += per_value * dmean.at<Real>(outer, group);
    if (dstretch) line.slope += rstd * dstretch.at<Real>(outer, group);
    if (dshift) line.shift += rstd * dshift.at<Real>(outer, group);
    line.shift += channel.shift * line.slope;
    return line;
  }
};

}  // namespace jaxnorm
