// Cross-entropy, as the back ends receive it. Every buffer has been checked.
#pragma once

#include "common/softmax.h"

namespace jaxnorm {

// What every form of cross-entropy knows. A row's *target* is its labels, smoothed: (1 - smoothing)
// * label + smoothing / width.
struct Classes {
  RowLayout layout;
  Buffer logits;
  Buffer labels;  // An int32 for each row, or soft labels of the logits' shape.
  double soft_cap = 0;
  double smoothing = 0;
  int64_t ignore_index = 0;  // Beyond int32 when no label is ignored.
  SavedExpSums saved;

  JAXNORM_INLINE bool has(int32_t label) const { return label >= 0 && label < layout.width; }
};

// From labels to the target, for one GPU value or one CPU vector.
template <typename Real>
struct Smoothing {
  Real kept;
  Real spread;

  JAXNORM_INLINE explicit Smoothing(const Classes& classes)
      : kept(1 - classes.smoothing), spread(classes.smoothing / classes.layout.width) {}

  template <typename Value>
  JAXNORM_INLINE Value operator()(Value label) const {
    return label * kept + spread;
  }

  // A target of 0 on a logit of -inf is no term of the loss.
  template <typename Value>
  JAXNORM_INLINE Value label_gradient(Value label, Value log_probability, Real dloss) const {
    const auto is_absent = ((*this)(label) == 0) & (log_probability == -kInfinity<Real>);
    return is_absent ? Value{} : log_probability * (-dloss * kept);
  }
};

struct CrossEntropyForward {
  Classes classes;
  Buffer loss;
  Buffer logsumexp;

  // `its_logit()` is only called for a label that exists.
  template <typename Real, typename Logit>
  JAXNORM_INLINE void finish(int64_t row, ClassSums<Real> sums, int32_t label,
                             Logit its_logit) const {
    const Real maximum = sums.exps.maximum, log_sum = sums.exps.log_sum();
    Real value = label == classes.ignore_index ? 0 : kNan<Real>;
    if (label != classes.ignore_index && classes.has(label)) {
      const Real smoothing = classes.smoothing, own = maximum / 2 - its_logit() / 2;
      value =
          log_sum + 2 * (smoothing > 0 ? (1 - smoothing) * own + smoothing * sums.half_gap : own);
    }
    const auto store = [row](const Buffer& result, Real number) JAXNORM_INLINE_LAMBDA {
      if (result) result.as<Real>()[row] = number;
    };
    store(loss, value);
    store(logsumexp, maximum + log_sum);
    store(classes.saved.maximum, maximum);
    store(classes.saved.log_sum, log_sum);
  }
};

struct CrossEntropyBackward {
  Classes classes;
  Buffer dloss;
  Buffer dlogsumexp;
  Buffer dlogits;  // It may be the logits' own buffer.
};

// dlogit = probability * of_probability - of_class, and the label's also loses `of_label`.
template <typename Real>
struct ClassWeights {
  Real of_probability;
  Real of_class;
  Real of_label;
  bool is_zero;  // The row has no cotangent, so its label and its logits may be anything.

  JAXNORM_INLINE ClassWeights(const Classes& classes, Smoothing<Real> smoothing, int32_t label,
                              Real dloss, Real dlogsumexp) {
    const bool unused = label == classes.ignore_index || dloss == 0;
    dloss = unused ? 0 : classes.has(label) ? dloss : kNan<Real>;
    of_probability = dloss + dlogsumexp;
    of_class = dloss * smoothing.spread;
    of_label = dloss * smoothing.kept;
    is_zero = unused && dlogsumexp == 0;
  }

  // For CrossEntropyWithGradient.
  JAXNORM_INLINE ClassWeights(Smoothing<Real> smoothing, ClassSums<Real> sums, Real dloss,
                              Real dlogsumexp, Real dsquare)
      : of_probability(dloss * sums.mass + dlogsumexp),
        of_class(dloss * smoothing.spread),
        of_label(dloss * smoothing.kept),
        is_zero(dloss == 0 && dlogsumexp == 0 && dsquare == 0) {
    if (dsquare != 0) of_probability += 2 * dsquare * (sums.exps.maximum + sums.exps.log_sum());
  }
};

// The results for a target that may have any sum, its *mass*.
struct Losses {
  Buffer loss;
  Buffer logsumexp;
  Buffer mass;

  template <typename Real>
  JAXNORM_INLINE void store(int64_t row, ClassSums<Real> sums, const SavedExpSums& saved) const {
    const Real maximum = sums.exps.maximum, log_sum = sums.exps.log_sum();
    const auto put = [row](const Buffer& result, Real number) JAXNORM_INLINE_LAMBDA {
      if (result) result.as<Real>()[row] = number;
    };
    put(loss, sums.mass * log_sum + 2 * sums.half_gap);
    put(logsumexp, maximum + log_sum);
    put(mass, sums.mass);
    put(saved.maximum, maximum);
    put(saved.log_sum, log_sum);
  }
};

struct SoftCrossEntropyForward {
  Classes classes;
  Losses losses;
};

struct SoftCrossEntropyBackward {
  Classes classes;
  Buffer mass;
  Buffer dloss;
  Buffer dlogsumexp;
  Buffer dlogits;  // It may be the logits' own buffer.
  Buffer dlabels;
};

// Both directions at once, for cotangents that are known beforehand. A label that is out of range
// stands for zeros.
struct CrossEntropyWithGradient {
  Classes classes;
  Parameter bias;  // Added before the cap.
  Buffer dloss;
  Buffer dlogsumexp;
  Buffer dsquare;  // Of logsumexp².
  Losses losses;
  Buffer dlogits;  // It may be the logits' own buffer.
};

}  // namespace jaxnorm
