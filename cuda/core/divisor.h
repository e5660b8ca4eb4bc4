// Division by a number that the host knows, in three instructions.
#pragma once

#include <bit>

#include "common/portable.h"

namespace jaxnorm::gpu {

// For dividends below 2^31 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        factor_((((uint64_t{1} << shift_) - value) << 32) / value + 1) {}

  JAXNORM_INLINE friend uint32_t operator/(uint32_t n, const Divisor& d) {
    return (static_cast<uint32_t>(uint64_t{n} * d.factor_ >> 32) + n) >> d.shift_;
  }
  JAXNORM_INLINE friend uint32_t operator%(uint32_t n, const Divisor& d) {
    return n - n / d * d.value_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t factor_;
};

}  // namespace jaxnorm::gpu
