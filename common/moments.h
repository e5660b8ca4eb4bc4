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

template <typename Real>
JAXNORM_INLINE Real within_range(Real value) {
#ifdef JAXNORM_ON_GPU
  return fmin(fmax(value, kLowest<Real>), -kLowest<Real>);
#else
  return lesser(greater(value, kLowest<Real>), -kLowest<Real>);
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
    const Real grow = shrink == 1 ? 1 : 1 / kShrink<Real>, mean = pivot + offset;
    return {count, mean * grow, ((pivot - mean) + offset) * grow, variance < 0 ? 0 : variance,
            shrink};
  }

  // Chan's update. `a` should not be much the shorter run.
  JAXNORM_INLINE friend Moments merge(Moments a, Moments b) {
    if (b.count == 0) return a;
    const Real count = a.count + b.count, share = b.count / count;
    const Real gap = (b.mean - a.mean) + (b.correction - a.correction), first = a.shrunk_variance;
    const Real variance = first + share * (b.shrunk_variance - first + (1 - share) * gap * gap);
    if (__builtin_expect(a.shrink * b.shrink != 1 || !is_finite(variance), false))
      return merge_shrunk(a, b, count, share);
    const Real offset = a.correction + share * gap, mean = a.mean + offset;
    return {count, mean, (a.mean - mean) + offset, variance, 1};
  }

  // Whether nothing overflowed, and the mean is below the standard deviation, as in most rows.
  JAXNORM_INLINE bool is_plain() const { return (shrink == 1) & (mean * mean < shrunk_variance); }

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
  // For runs whose squares overflow, or that hold infinities.
  JAXNORM_INLINE static Moments merge_shrunk(Moments a, Moments b, Real count, Real share) {
    constexpr Real k = kShrink<Real>;
    if (a.count == 0) return b;
    const auto shrunk = [](const Moments& run) JAXNORM_INLINE_LAMBDA {
      return run.shrink == 1 ? run.shrunk_variance * k * k : run.shrunk_variance;
    };
    const Real gap = (b.mean * k - a.mean * k) + (b.correction - a.correction) * k;
    if (!is_finite(gap)) return {count, a.mean + b.mean, kNan<Real>, kNan<Real>, k};
    const Real variance = (1 - share) * (shrunk(a) + share * gap * gap) + share * shrunk(b);
    return about(a.mean * k, a.correction * k + share * gap, variance, count, k);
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

// An infinity among the values is their mean, or their mean square. A Count would make it NaN.
template <typename Real>
JAXNORM_INLINE void keep_infinity(Moments<Real>& moments, PowerSums<Real> shrunk, bool centered) {
  if (is_finite(shrunk.squares)) return;
  moments.mean = centered ? shrunk.values : 0;
  if (!centered) moments.shrunk_variance = shrunk.squares;
}

// The moments of values whose plain `sums` are known. Unless `centered`, the mean is taken as 0.
//
// E[x²] - E[x]² costs at most one bit while the mean is below the standard deviation, as it is in
// most rows. Otherwise, and on overflow, `resum(shrink, pivot)` sums value * shrink - pivot, which
// is as good as the corrected two-pass algorithm. `any` joins callers that must loop together.
template <typename Real, typename Resum, typename Any>
JAXNORM_INLINE Moments<Real> measure_moments(bool centered, const Count<Real>& count,
                                             PowerSums<Real> sums, Resum resum, Any any) {
  Real offset, variance;
  const auto is_doubtful = [&]() JAXNORM_INLINE_LAMBDA {
    offset = centered ? sums.values / count : 0;
    variance = sums.squares / count - offset * offset;
    // No short circuit, which a GPU would make a branch.
    return ((offset != 0) & (offset * offset >= variance)) | !is_finite(variance);
  };
  bool in_doubt = is_doubtful();
  Moments<Real> moments{count.value, offset, 0, variance, 1};
  if (__builtin_expect(!any(in_doubt), true)) return moments;

  // At most one retry for overflow and one for the mean.
  int retries = 2;
  do {
    const bool overflowed = !is_finite(moments.shrunk_variance);
    const Real shrink = overflowed ? kShrink<Real> : moments.shrink;
    // Rounding can carry a first estimate of the largest numbers' mean beyond them.
    const Real mean = within_range(moments.mean);
    const Real pivot = overflowed ? 0 : mean * shrink;
    sums = resum(shrink, pivot);
    const bool still_in_doubt = is_doubtful();
    if (in_doubt) moments = Moments<Real>::about(pivot, offset, variance, count.value, shrink);
    in_doubt &= still_in_doubt;
  } while (--retries > 0 && any(in_doubt));
  keep_infinity(moments, sums, centered);
  return moments;
}

// The same, where reading the values again is expensive. It sums about the mean of eight of them,
// which costs at most 2 bits unless that is 1.7 standard deviations off, as it is once in a million
// runs. A retry must be that rare: on a GPU, one block that reads again holds up the whole grid.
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
      keep_infinity(moments, sums, centered);
      shrink = kShrink<Real>;
      pivot = 0;
    }
    return settled_;
  }

 private:
  bool settled_ = false;
};

}  // namespace jaxnorm
