// Softmax, as the back ends receive it. Every buffer has been checked.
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

}  // namespace jaxnorm
