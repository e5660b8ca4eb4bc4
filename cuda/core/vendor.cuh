// The device's instructions, under names that serve both vendors.
#pragma once

#ifdef __HIP__
#include "cuda/vendor/amd.cuh"
#else
#include "cuda/vendor/nvidia.cuh"
#endif

namespace jaxnorm::gpu {

// Warp-wide operations on any type. Every lane must take part.

template <typename T, typename Move>
JAXNORM_DEVICE T word_by_word(T value, Move move) {
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
  unrolled<sizeof(T) / 4>([&](int i) { words[i] = move(words[i]); });
  memcpy(&value, words, sizeof value);
  return value;
}

template <typename T>
JAXNORM_DEVICE T shuffle_xor(T value, int distance) {
  return word_by_word(value, [&](uint32_t word) { return word_from_xor(word, distance); });
}

// The value of lane `index` in the caller's aligned run of `lanes` lanes.
template <typename T>
JAXNORM_DEVICE T shuffle_in_run(T value, int index, int lanes) {
  return word_by_word(value, [&](uint32_t word) { return word_from_run(word, index, lanes); });
}

// Only the caller's aligned run of `lanes` lanes has to take part.
template <typename T>
JAXNORM_DEVICE T shuffle_xor_among(T value, int distance, int lanes) {
  return word_by_word(value,
                      [&](uint32_t word) { return word_from_xor_among(word, distance, lanes); });
}

template <typename Unsigned>
JAXNORM_DEVICE Unsigned warp_max(Unsigned value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value = greater(value, shuffle_xor(value, distance));
  return value;
}

// The same value, kept in a register.
template <typename T>
JAXNORM_DEVICE T pin(T value) {
  return word_by_word(value, [](uint32_t word) { return pin_word(word); });
}

// An `if` that stays a branch. A short body would become predicated instructions, which take their
// time to issue whether or not they apply.
template <typename Body>
JAXNORM_DEVICE void rarely(bool wanted, Body body) {
  if (__builtin_expect(!wanted, true)) return;
#pragma unroll 1
  do body();
  while (opaque(0));
}

// Stands in for a helper that a kernel does without.
struct Unused {
  template <typename... Arguments>
  JAXNORM_DEVICE explicit Unused(const Arguments&...) {}
};

// The compiler moves no memory access across this, and reuses no value loaded before it.
JAXNORM_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// Unlike fmax and fmin, these keep NaN.

template <typename Real>
JAXNORM_DEVICE Real max_or_nan(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

template <typename Real>
JAXNORM_DEVICE Real min_or_nan(Real a, Real b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Real) == 4) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a < b || a != a ? a : b;
}

// 16-bit floats. A word holds two, the first in its low half.

struct Float16 {
  uint16_t bits;

  JAXNORM_DEVICE static float2 widen(uint32_t word) { return from_float16s(word); }
  JAXNORM_DEVICE static uint32_t narrow(float a, float b) { return to_float16s(a, b); }
};

struct Bfloat16 {
  uint16_t bits;

  JAXNORM_DEVICE static float2 widen(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
  JAXNORM_DEVICE static uint32_t narrow(float a, float b) { return to_bfloat16s(a, b); }
};

// The functions that common/activation.h builds on.
template <typename T>
struct Math;

template <>
struct Math<float> {
  using Value = float;
  using Real = float;

  JAXNORM_DEVICE static float exp2(float t) { return fast_exp2(t); }
  JAXNORM_DEVICE static float reciprocal(float t) { return fast_reciprocal(t); }
};

template <>
struct Math<double> {
  using Value = double;
  using Real = double;

  // Calls, not inlined: float64 is untuned, and these are long.
  __device__ __attribute__((noinline)) static double exp2(double t) { return ::exp2(t); }
  __device__ __attribute__((noinline)) static double reciprocal(double t) { return 1 / t; }
  __device__ __attribute__((noinline)) static double tanh(double t) { return ::tanh(t); }
  __device__ __attribute__((noinline)) static double erfc(double t) { return ::erfc(t); }
};

}  // namespace jaxnorm::gpu
