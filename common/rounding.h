// float32 to narrower formats, to nearest with ties to even, where no instruction does it.
//
// `Floats` is one value or a vector. Each result is in the low bits of a lane of `Words`.
#pragma once

#include "common/portable.h"

namespace jaxnorm {

// The bits of a positive float with kMantissa bits after the point, whose smallest normal number is
// 2^kLeast, from those of a float32 within its range.
template <int kMantissa, int kLeast, typename Floats, typename Words>
JAXNORM_INLINE Words round_magnitude(Words size) {
  constexpr int kDropped = 23 - kMantissa;
  // This number's last bit is worth one subnormal step, so adding it rounds.
  constexpr uint32_t kRounder = (127 + kLeast + kDropped) << 23;
  const Words tiny = bits_as<Words>(bits_as<Floats>(size) + bits_as<float>(kRounder)) - kRounder;
  const Words half_step = ((1u << (kDropped - 1)) - 1) + (size >> kDropped & 1);
  const Words normal = (size - ((126u + kLeast) << 23) + half_step) >> kDropped;
  return size < (127u + kLeast) << 23 ? tiny : normal;
}

template <typename Words, typename Floats>
JAXNORM_INLINE Words bfloat16_bits(Floats values) {
  const Words bits = bits_as<Words>(values);
  return (values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// Rounds to odd, so that a second rounding gives what a single one would have.
JAXNORM_INLINE float sticky_float(double value) {
  const float nearest = value;
  if (nearest == value || value != value) return nearest;
  const bool grew = (nearest > value) == (value > 0);
  return bits_as<float>((bits_as<uint32_t>(nearest) - grew) | 1);
}
JAXNORM_INLINE float sticky_float(float value) { return value; }

// The quantised formats take values within their range, or NaN.

struct Int8Format {
  static constexpr float kLowest = -128, kHighest = 127;

  template <typename Words, typename Floats>
  JAXNORM_INLINE static Words bits_of(Floats values) {
    return bits_as<Words>((values == values ? values : Floats{}) + 0x1.8p23f) & 0xff;
  }
};

template <int kMantissa, int kLeast, int kLargest>
struct Float8Format {
  static constexpr float kLowest = -kLargest, kHighest = kLargest;

  template <typename Words, typename Floats>
  JAXNORM_INLINE static Words bits_of(Floats values) {
    const Words bits = bits_as<Words>(values);
    const Words size = round_magnitude<kMantissa, kLeast, Floats>(bits & 0x7fffffff);
    return (values == values ? size : Words{} + 0x7f) | (bits >> 24 & 0x80);
  }
};
using Float8E4m3Format = Float8Format<3, -6, 448>;
using Float8E5m2Format = Float8Format<2, -14, 57344>;

}  // namespace jaxnorm
