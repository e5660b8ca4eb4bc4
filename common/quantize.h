// A result in int8 or float8: values = clip(round(y / scale), lowest, highest).
#pragma once

#include "common/row_layout.h"

namespace jaxnorm {

// The numbers are part of the FFI targets' attributes.
enum class Rounding : int32_t { kEven = 0, kAway = 1 };

struct Quantization {
  Buffer values;
  Parameter given_scale;  // float32. When absent, each row gets its own,
  Buffer row_scale;       // which is stored here if it is wanted.
  Rounding rounding = Rounding::kEven;
  float lowest = 0;
  float highest = 0;
  float share_of_highest = 0;  // 1 / highest.

  JAXNORM_INLINE explicit operator bool() const { return values || row_scale; }

  // Never subnormal, so that a row of zeros or of tiny values has a finite reciprocal.
  JAXNORM_INLINE float scale_for(float largest) const {
    return greater(largest * share_of_highest, 0x1p-126f);
  }

  // Whether y / scale must be rounded correctly, so that a tie stays one. A product is quicker.
  JAXNORM_INLINE bool divides() const { return given_scale || rounding == Rounding::kAway; }

  // To be set in the bits of y / scale, which is then rounded to even. The last bit is clear in a
  // tie, and set in its neighbours, so this moves ties away from zero and nothing else across one.
  JAXNORM_INLINE int tie_bit() const { return rounding == Rounding::kAway; }
};

// The largest |y|, or NaN if there is one.
template <typename Real>
struct Magnitude {
  Real value = 0;

  JAXNORM_INLINE friend Magnitude merge(Magnitude a, Magnitude b) {
    return b.value > a.value || b.value != b.value ? b : a;
  }
};

}  // namespace jaxnorm
