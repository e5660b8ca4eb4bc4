// Layer norm and RMS norm, as the back ends receive them. Every buffer has been checked.
#pragma once

#include "common/activation.h"
#include "common/row_layout.h"

namespace jaxnorm {

// y = activation(normalised * (scale_offset + scale) + bias)
struct Affine {
  Parameter scale;  // When absent, the whole factor is 1.
  Parameter bias;
  double scale_offset = 0;
  Activation activation = Activation::kNone;
};

// normalised = (x - mean - correction) * rstd, with one of each for every row.
struct SavedStats {
  Buffer mean;
  Buffer correction;
  Buffer rstd;
};

struct NormForward {
  RowLayout layout;
  bool centered = false;  // False for RMS norm.
  double epsilon = 0;
  Buffer x;
  Affine affine;
  Buffer y;
  Buffer variance;
  SavedStats stats;
};

struct NormBackward {
  enum Sum { kDscale, kDbias, kSums };

  RowLayout layout;
  bool centered = false;
  Buffer x;
  Affine affine;
  SavedStats stats;
  Buffer dy;
  Buffer dmean;
  Buffer dvariance;
  Buffer dx;
  Buffer sums[kSums];  // Along the walked axis: (groups, width).
};

// The two sums over a row that dx needs, with g = dy * scale.
template <typename Real>
struct NormGradientSums {
  Real g = 0;
  Real g_normalised = 0;

  JAXNORM_INLINE friend NormGradientSums merge(NormGradientSums a, NormGradientSums b) {
    return {a.g + b.g, a.g_normalised + b.g_normalised};
  }
};

// dx = g * rstd + normalised * slope + shift
template <typename Real>
struct NormGradientLine {
  Real slope;
  Real shift;

  // `per_column` is 1 / width.
  JAXNORM_INLINE NormGradientLine(NormGradientSums<Real> sums, Real rstd, Real per_column)
      : slope(-sums.g_normalised * per_column * rstd), shift(-sums.g * per_column * rstd) {}

  JAXNORM_INLINE void add_stats_cotangents(const NormBackward& norm, int64_t row, Real rstd,
                                           Real per_column) {
    if (norm.dvariance) slope += 2 * per_column * norm.dvariance.as<Real>()[row] / rstd;
    if (norm.dmean) shift += per_column * norm.dmean.as<Real>()[row];
  }
};

}  // namespace jaxnorm
