// tanh, for one GPU value or one CPU vector. `Math` is as in activation.h.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace jaxnorm {

// Good to a few ulp near 0 as well, because a soft cap multiplies the error.
template <typename Math>
JAXNORM_INLINE typename Math::Value tanh_of(typename Math::Value u) {
  using Value = typename Math::Value;
  if constexpr (std::is_same_v<typename Math::Real, double>) {
    return Math::tanh(u);
  } else {
    const Value square = u * u;
    Value p = square * -0.00570498438f + 0.020639085f;  // A minimax fit on |u| <= 5/8.
    p = ((p * square - 0.0537397145f) * square + 0.133314422f) * square - 0.333332819f;
    const Value far = 1 - 2 * Math::reciprocal(Math::exp2(u * 2.88539008f) + 1);
    return square < 0.390625f ? u + u * square * p : far;
  }
}

}  // namespace jaxnorm
