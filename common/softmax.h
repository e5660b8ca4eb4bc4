// Softmax and cross-entropy, as the back ends receive them. Every buffer has been checked.
#pragma once

#include "common/column_layout.h"
#include "common/exp_sums.h"
#include "common/row_layout.h"

namespace jaxnorm {

// logit = cap(scale * x) + bias, and -inf where it is masked.
struct Logits {
  Buffer x;
  Parameter scale;  // In the arithmetic's type. When absent, `fixed_scale` holds.
  double fixed_scale = 1;
  double soft_cap = 0;  // 0 for none.
  Parameter bias;
  Parameter where;
  Parameter last_key;  // int32. Later columns are masked, and are not read.
};

// Not added up to a logsumexp, in which a large maximum would round the log-sum away.
struct SavedExpSums {
  Buffer maximum;
  Buffer log_sum;
};

struct SoftmaxForward {
  RowLayout layout;
  bool log = false;
  Logits logits;
  Buffer y;
  SavedExpSums saved;
};

// From `y` if that is given, or else from x and what was saved.
struct SoftmaxBackward {
  enum Sum { kDbias, kDscale, kSums };

  RowLayout layout;
  bool log = false;
  Logits logits;
  Buffer y;
  SavedExpSums saved;
  Buffer dy;
  Buffer dx;
  Buffer sums[kSums];  // Along the walked axis: (groups, width).
};

// Over `before`, of scale * x.
struct InnerSoftmaxForward {
  ColumnLayout layout;
  bool log;
  Buffer x;
  double scale;
  Buffer y;
  SavedExpSums saved;

  template <typename Real>
  JAXNORM_INLINE void close_group(int64_t outer, int64_t group, ExpSum<Real> exps) const {
    const int64_t index = outer * layout.groups + group;
    if (saved.maximum) saved.maximum.as<Real>()[index] = exps.maximum;
    if (saved.log_sum) saved.log_sum.as<Real>()[index] = exps.log_sum();
  }
};

struct InnerSoftmaxBackward {
  ColumnLayout layout;
  bool log;
  Buffer input;  // x if there is a maximum, and otherwise y.
  double scale;
  Table maximum;
  Table log_sum;
  Buffer dy;
  Buffer dx;
};

// What both directions of cross-entropy know.
struct Classes {
  RowLayout layout;
  Buffer logits;
  Buffer labels;  // int32
  double soft_cap = 0;
  double smoothing = 0;
  int64_t ignore_index = 0;  // Beyond int32 when no label is ignored.
  SavedExpSums saved;

  JAXNORM_INLINE bool has(int32_t label) const { return label >= 0 && label < layout.width; }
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

  // `smoothing` and `spread`, which is smoothing / width, come in the arithmetic's type.
  JAXNORM_INLINE ClassWeights(const Classes& classes, Real smoothing, Real spread, int32_t label,
                              Real dloss, Real dlogsumexp) {
    const bool unused = label == classes.ignore_index || dloss == 0;
    dloss = unused ? 0 : classes.has(label) ? dloss : kNan<Real>;
    of_probability = dloss + dlogsumexp;
    of_class = dloss * spread;
    of_label = dloss * (1 - smoothing);
    is_zero = unused && dlogsumexp == 0;
  }
};

}  // namespace jaxnorm
