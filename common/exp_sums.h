// What a run of logits is reduced to, and how two runs join.
#pragma once

#include <limits>

#include "common/portable.h"

namespace jaxnorm {

template <typename Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <typename Real>
inline constexpr Real kLowest = std::numeric_limits<Real>::lowest();
template <typename Real>
inline constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

template <typename Real>
JAXNORM_INLINE Real exp_of(Real value) {
#ifdef JAXNORM_ON_GPU
  return sizeof(Real) == 4 ? __expf(value) : exp(value);
#else
  return sizeof(Real) == 4 ? __builtin_expf(value) : __builtin_exp(value);
#endif
}

template <typename Real>
JAXNORM_INLINE Real log_of(Real value) {
#ifdef JAXNORM_ON_GPU
  return log(value);
#else
  return sizeof(Real) == 4 ? __builtin_logf(value) : __builtin_log(value);
#endif
}

template <typename Real>
struct Sum {
  Real value = 0;

  JAXNORM_INLINE friend Sum merge(Sum a, Sum b) { return {a.value + b.value}; }
};

// The maximum is never below the lowest finite number, so a run of -inf has the sum 0 and forms no
// inf - inf. It may ignore a NaN: the sum keeps it.
template <typename Real>
struct ExpSum {
  Real maximum = kLowest<Real>;
  Real sum = 0;  // Of exp(logit - maximum).

  JAXNORM_INLINE friend ExpSum merge(ExpSum a, ExpSum b) {
    const Real maximum = greater(a.maximum, b.maximum);
    return {maximum, a.sum * exp_of(a.maximum - maximum) + b.sum * exp_of(b.maximum - maximum)};
  }

  // False for a row of -inf, and for one with +inf or NaN.
  JAXNORM_INLINE bool is_regular() const { return sum > 0; }
  JAXNORM_INLINE Real log_sum() const { return is_regular() ? log_of(sum) : kNan<Real>; }
};

// With label smoothing, the loss also needs the mean logit. As a distance below the maximum, that
// loses nothing to an offset which all logits share.
template <typename Real>
struct ClassSums {
  ExpSum<Real> exps;
  Real share = 0;  // Of the row that this run covers.
  Real gap = 0;    // The sum of (maximum - logit) / width.

  JAXNORM_INLINE Real gap_below(Real maximum) const {
    return share > 0 ? gap + share * (maximum - exps.maximum) : 0;
  }

  JAXNORM_INLINE friend ClassSums merge(ClassSums a, ClassSums b) {
    const ExpSum<Real> exps = merge(a.exps, b.exps);
    return {exps, a.share + b.share, a.gap_below(exps.maximum) + b.gap_below(exps.maximum)};
  }
};

}  // namespace jaxnorm
