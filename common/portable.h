// What lets one header serve the GPU and every CPU build.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __HIP__
#include <hip/hip_runtime.h>  // nvcc includes its own unasked.

#include <cmath>
#endif

// Shared code is always inlined: a copy compiled for AVX-512 must never become a symbol that the
// linker could hand to the baseline build.
#if defined(__CUDACC__) || defined(__HIP__)
#define JAXNORM_INLINE __host__ __device__ __forceinline__
#define JAXNORM_DEVICE __device__ __forceinline__
#define JAXNORM_INLINE_LAMBDA
#define JAXNORM_UNROLL _Pragma("unroll")
#else
#define JAXNORM_INLINE inline __attribute__((always_inline))
#define JAXNORM_INLINE_LAMBDA __attribute__((always_inline))
#define JAXNORM_UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define JAXNORM_ON_GPU
#endif

namespace jaxnorm {

#ifdef __HIP__
// Clang's pass for the host would otherwise see only their float64 forms.
using std::abs, std::fma, std::fmax, std::fmin;
#endif

#ifdef JAXNORM_DEVICE
// Calls `body(i)` for each i below kCount, unrolled, so that arrays indexed by i stay in registers.
template <int kCount, typename Body>
JAXNORM_DEVICE void unrolled(Body body) {
  JAXNORM_UNROLL
  for (int i = 0; i < kCount; ++i) body(i);
}
#endif

template <typename Real>
inline constexpr Real kLog2E = 1.4426950408889634;
template <typename Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <typename Real>
inline constexpr Real kLowest = std::numeric_limits<Real>::lowest();
template <typename Real>
inline constexpr Real kNan = std::numeric_limits<Real>::quiet_NaN();

template <typename To, typename From>
JAXNORM_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
JAXNORM_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <typename T>
JAXNORM_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <typename T>
JAXNORM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JAXNORM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace jaxnorm
