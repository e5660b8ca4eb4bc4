// The mean and variance of a run of values, and how two runs join.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace jaxnorm {

// Values whose squares overflow are summed again, multiplied by this. It is exact, brings the
// largest finite number into range, and leaves a sum that overflowed far above the subnormals.
template <typename Real>
inline constexpr Real kShrink = std::is_same_v<Real, float> ? 0x1p-80 : 0x1p-600;

template <typename Real>
JAXNORM_INLINE bool is_finite(Real value) {
#ifdef JAXNORM_ON_GPU
  return isfinite(value);
#else
  return __builtin_isfinite(value);
#endif
}

// Division by a count, exact whenever the quotient is representable, as a constant row needs.
template <typename Real>
struct Count {
  Real value;
  Real reciprocal;

  JAXNORM_INLINE explicit Count(Real count) : value(count), reciprocal(1 / count) {}

  JAXNORM_INLINE friend Real operator/(Real sum, const Count& count) {
#ifdef JAXNORM_ON_GPU
    // One Newton step, in place of a division's ten instructions and branch.
    const Real estimate = sum * count.reciprocal;
    return fma(fma(-estimate, count.value, sum), count.reciprocal, estimate);
#else
    return sum / count.value;
#endif
  }
};

template <typename Real>
struct Moments {
  Real count = 0;
  Real mean = 0;
  Real correction = 0;  // What rounding took from `mean`. It matters when the mean is large.
  Real shrunk_variance = 0;
  Real shrink = 1;  // 1 or kShrink: the variance is that of the values times this.

  // From the mean `offset` and the variance of value * shrink - pivot.
  JAXNORM_INLINE static Moments about(Real pivot, Real offset, Real variance, Real count,
                                      Real shrink) {
    const Real grow = shrink == 1 ? 1 : 1 / kShrink<Real>;
    Moments moments{count, pivot * grow, 0, variance < 0 ? 0 : variance, shrink};
    moments.move_mean(offset * grow);
    return moments;
  }

  // Chan's update. `a` should not be much the shorter run.
  JAXNORM_INLINE friend Moments merge(Moments a, Moments b) {
    if (b.count == 0) return a;
    const Real count = a.count + b.count;
    const Real share = b.count / count;
    const Real delta = (b.mean - a.mean) + (b.correction - a.correction);
    const Real shrink = is_finite(4 * delta * delta) ? lesser(a.shrink, b.shrink) : kShrink<Real>;
    const Real first = a.variance_at(shrink), gap = delta * shrink;
    const Real variance = first + share * (b.variance_at(shrink) - first + (1 - share) * gap * gap);
    Moments merged{count, a.mean, 0, variance, shrink};
    merged.move_mean(a.correction + share * delta);
    return merged;
  }

  JAXNORM_INLINE Real variance() const {
    constexpr Real kGrow = 1 / kShrink<Real>;
    return shrink == 1 ? shrunk_variance : shrunk_variance * kGrow * kGrow;
  }

  // 1 / sqrt(variance + epsilon), also when the variance itself overflows.
  JAXNORM_INLINE Real rstd(Real epsilon) const {
    const Real whole = variance();
    const bool fits = is_finite(whole);
    const Real square = fits ? whole + epsilon : shrunk_variance;
#ifdef JAXNORM_ON_GPU
    return (fits ? 1 : shrink) * rsqrt(square);
#else
    return (fits ? 1 : shrink) / static_cast<Real>(__builtin_sqrt(square));
#endif
  }

 private:
  JAXNORM_INLINE void move_mean(Real offset) {
    const Real moved = mean + offset;
    correction = (mean - moved) + offset;
    mean = moved;
  }

  JAXNORM_INLINE Real variance_at(Real new_shrink) const {
    return new_shrink == shrink ? shrunk_variance : shrunk_variance * new_shrink * new_shrink;
  }
};

template <typename Real>
struct PowerSums {
  Real values;
  Real squares;

  JAXNORM_INLINE friend PowerSums merge(PowerSums a, PowerSums b) {
    return {a.values + b.values, a.squares + b.squares};
  }
};

// The moments of values whose `plain` sums are known. Unless `centered`, the mean is taken as 0.
//
// E[x²] - E[x]² costs at most one bit while the mean is below the standard deviation, as it is in
// most rows. Otherwise, and on overflow, `resum(shrink, pivot)` sums value * shrink - pivot, which
// is as good as the corrected two-pass algorithm. `any` joins callers that must loop together.
template <typename Real, typename Resum, typename Any>
JAXNORM_INLINE Moments<Real> measure_moments(bool centered, const Count<Real>& count,
                                             PowerSums<Real> plain, Resum resum, Any any) {
  Real offset, variance;
  const auto is_doubtful = [&](PowerSums<Real> sums) JAXNORM_INLINE_LAMBDA {
    offset = centered ? sums.values / count : 0;
    variance = sums.squares / count - offset * offset;
    return !is_finite(variance) || (offset != 0 && offset * offset >= variance);
  };
  bool in_doubt = is_doubtful(plain);
  Moments<Real> moments{count.value, offset, 0, variance, 1};
  if (__builtin_expect(!any(in_doubt), true)) return moments;

  // At most one retry for overflow and one for the mean.
  int retries = 2;
  do {
    const bool overflowed = !is_finite(moments.shrunk_variance);
    const Real shrink = overflowed ? kShrink<Real> : moments.shrink;
    const Real pivot = overflowed ? 0 : moments.mean * shrink;
    const bool still_in_doubt = is_doubtful(resum(shrink, pivot));
    if (in_doubt) moments = Moments<Real>::about(pivot, offset, variance, count.value, shrink);
    in_doubt &= still_in_doubt;
  } while (--retries > 0 && any(in_doubt));
  return moments;
}

// The same, where a second reading is dear. It sums about the mean of eight of the values, which
// costs at most 2 bits unless that is 1.7 standard deviations off, as it is once in a million runs.
// That must be rare: on a GPU, one block that reads again holds up the whole grid.
template <typename Real>
class MomentsSearch {
 public:
  static constexpr int kMaxAttempts = 3;
  static constexpr int kSamples = 8;

  // The next sums are to be of value * shrink - pivot.
  Real pivot = 0;
  Real shrink = 1;
  Moments<Real> moments;

  // Where a sample lies among `count` values: far apart, and not all on an image's border.
  JAXNORM_INLINE static int64_t place_of(int index, int64_t count) {
    return count * ((977 * index + 587) % 4096) >> 12;
  }

  // In pairs, which is exact for a constant.
  JAXNORM_INLINE void start(const Real (&samples)[kSamples]) {
    const auto of_four = [](const Real* x) { return (x[0] + x[1]) + (x[2] + x[3]); };
    pivot = (of_four(samples) + of_four(samples + 4)) / kSamples;
  }

  // Returns whether `moments` is final.
  JAXNORM_INLINE bool take(PowerSums<Real> sums, const Count<Real>& count, bool centered) {
    if (settled_) return true;
    const Real offset = centered ? sums.values / count : 0;
    const Real variance = sums.squares / count - offset * offset;
    moments = Moments<Real>::about(pivot, offset, variance, count.value, shrink);
    if (is_finite(variance)) {
      settled_ = offset == 0 || offset * offset < 3 * variance;
      pivot += offset;
    } else {
      settled_ = shrink != 1;
      shrink = kShrink<Real>;
      pivot = 0;
    }
    return settled_;
  }

 private:
  bool settled_ = false;
};

}  // namespace jaxnorm
