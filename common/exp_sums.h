// What a run of logits is reduced to, and how two runs join.
#pragma once

#include "common/portable.h"

namespace jaxnorm {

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

  // Finite for a row that is masked entirely, which must not set off jax_debug_nans.
  JAXNORM_INLINE Real saved_log_sum() const { return greater(log_of(sum), kLowest<Real>); }
};

// A loss also needs a weighted sum of the logits. As distances below the maximum, they lose nothing
// to an offset which all share. Half of such a distance cannot overflow.
template <typename Real>
struct ClassSums {
  ExpSum<Real> exps;
  Real mass = 0;      // The sum of the weights.
  Real half_gap = 0;  // The sum of weight * (maximum - logit) / 2.

  JAXNORM_INLINE Real half_gap_below(Real maximum) const {
    return half_gap + mass * (maximum / 2 - exps.maximum / 2);
  }

  JAXNORM_INLINE friend ClassSums merge(ClassSums a, ClassSums b) {
    const ExpSum<Real> exps = merge(a.exps, b.exps);
    return {exps, a.mass + b.mass, a.half_gap_below(exps.maximum) + b.half_gap_below(exps.maximum)};
  }
};

}  // namespace jaxnorm
