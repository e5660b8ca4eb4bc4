// Everything that is particular to NVIDIA's GPUs, apart from clusters (cluster.cuh).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include "common/portable.h"

#define JAXNORM_DEVICE __device__ __forceinline__

namespace jaxnorm::gpu {

inline constexpr int kWarpSize = 32;

// Calls `body(i)` for each i below kCount, unrolled, so that arrays indexed by i stay in registers.
template <int kCount, typename Body>
JAXNORM_DEVICE void unrolled(Body body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

// Warp-wide operations. Every lane must take part.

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
  return word_by_word(value, [&](uint32_t word) { return __shfl_xor_sync(~0u, word, distance); });
}

// The value of lane `index` in the caller's aligned run of `lanes` lanes.
template <typename T>
JAXNORM_DEVICE T shuffle_in_run(T value, int index, int lanes) {
  return word_by_word(value, [&](uint32_t word) { return __shfl_sync(~0u, word, index, lanes); });
}

// Only the caller's aligned run of `lanes` lanes has to take part.
template <typename T>
JAXNORM_DEVICE T shuffle_xor_among(T value, int distance, int lanes) {
  const uint32_t run = (~0u >> (kWarpSize - lanes)) << (threadIdx.x % kWarpSize & -lanes);
  return word_by_word(value, [&](uint32_t word) { return __shfl_xor_sync(run, word, distance); });
}

template <typename Unsigned>
JAXNORM_DEVICE Unsigned warp_max(Unsigned value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    value = greater(value, shuffle_xor(value, distance));
  return value;
}

#if __CUDA_ARCH__ >= 800
JAXNORM_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(~0u, value); }
#endif

JAXNORM_DEVICE bool any_lane(bool flag) { return __any_sync(~0u, flag); }

// The same value, kept in a register: the assembler would derive it again in every row.
template <typename T>
JAXNORM_DEVICE T pin(T value) {
  return shuffle_xor(value, 0);
}

template <typename T>
JAXNORM_DEVICE T* pin_shared(T* shared) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  return static_cast<T*>(__cvta_shared_to_generic(pin(address)));
}

// The same word, which the compiler must take as new. Without it, tests of a mask's 32 bits are
// hoisted out of the row loop into 32 registers.
JAXNORM_DEVICE uint32_t opaque(uint32_t word) {
  asm volatile("" : "+r"(word));
  return word;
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

// The compiler moves no memory access across this, and reuses no value loaded before it.
JAXNORM_DEVICE void compiler_fence() { asm volatile("" ::: "memory"); }

// Global memory, for pointers whose origin the compiler cannot see.

template <typename T>
JAXNORM_DEVICE T load_global(const T* source) {
  return __ldg(source);
}

template <typename T>
JAXNORM_DEVICE void store_global(T* target, T value) {
  __builtin_assume(__isGlobal(target));
  *target = value;
}

// A predicated store: written as an `if`, it becomes a branch around the value's conversion.
// Results bypass L1, which is worth 2% of the bandwidth on Hopper.
JAXNORM_DEVICE void store_vector_if(bool wanted, uint4* target, uint4 vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, "
      "%3, %4}; }" ::"l"(target),
      "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w), "r"(int{wanted}));
}

JAXNORM_DEVICE void store_vector_if(bool wanted, uint2* target, uint2 vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.L1::no_allocate.v2.b32 [%0], {%1, %2}; "
      "}" ::"l"(target),
      "r"(vector.x), "r"(vector.y), "r"(int{wanted}));
}

// As one instruction: the compiler would take the two halves apart.
JAXNORM_DEVICE uint64_t multiply_wide(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

// A product that the compiler will not fuse with an addition.
JAXNORM_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
JAXNORM_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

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

JAXNORM_DEVICE float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// Quantised types: four values to a word, rounded to even and saturated.

struct Int8 {
  // NaN becomes 0.
  JAXNORM_DEVICE static uint32_t narrow(const float* values) {
    uint32_t word = 0;
    unrolled<2>([&](int i) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
          : "+r"(word)
          : "r"(__float2int_rn(values[3 - 2 * i])), "r"(__float2int_rn(values[2 - 2 * i])));
    });
    return word;
  }
};

template <__nv_fp8_interpretation_t kFormat>
struct Float8 {
  JAXNORM_DEVICE static uint32_t narrow(const float* values) {
    const uint32_t low = __nv_cvt_float2_to_fp8x2({values[0], values[1]}, __NV_SATFINITE, kFormat);
    return low | __nv_cvt_float2_to_fp8x2({values[2], values[3]}, __NV_SATFINITE, kFormat) << 16;
  }
};
using Float8E4m3 = Float8<__NV_E4M3>;
using Float8E5m2 = Float8<__NV_E5M2>;

// 16-bit floats. A word holds two, the first in its low half.

struct Float16 {
  uint16_t bits;

  JAXNORM_DEVICE static float2 widen(uint32_t word) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  }
  JAXNORM_DEVICE static uint32_t narrow(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

struct Bfloat16 {
  uint16_t bits;

  JAXNORM_DEVICE static float2 widen(uint32_t word) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000u)};
  }
  JAXNORM_DEVICE static uint32_t narrow(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
};

// Copies from global to shared memory that complete later. Before sm_80 they complete at once.

// Unless `wanted`, writes zeros and reads nothing. kThroughL1 is for copies that share their
// 32-byte sector with another.
template <bool kThroughL1>
JAXNORM_DEVICE void copy_or_clear_async(uint4* shared, const uint4* global, bool wanted) {
#if __CUDA_ARCH__ >= 800
#define JAXNORM_COPY_ASYNC(cache)                                      \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], 16, p; }" ::"r"(address),   \
               "l"(global), "r"(int{wanted})                           \
               : "memory")
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (kThroughL1) {
    JAXNORM_COPY_ASYNC("ca");
  } else {
    JAXNORM_COPY_ASYNC("cg");
  }
#undef JAXNORM_COPY_ASYNC
#else
  *shared = wanted ? *global : uint4{};
#endif
}

// Of 8 or 16 bytes.
template <typename Vector>
JAXNORM_DEVICE void copy_async(Vector* shared, const Vector* global) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  if constexpr (sizeof(Vector) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address), "l"(global) : "memory");
  }
#else
  *shared = *global;
#endif
}

// Closes a batch of this thread's copies.
JAXNORM_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until only the newest kPending batches can be unfinished.
template <int kPending>
JAXNORM_DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Asks for a run of memory in L2 (sm_90 and later). Its start and length are multiples of 16.
JAXNORM_DEVICE void prefetch_run(const void* start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// The functions that common/activation.h builds on.
template <typename T>
struct Math;

template <>
struct Math<float> {
  using Value = float;
  using Real = float;

  // One instruction each, within 2 ulp.
  JAXNORM_DEVICE static float exp2(float t) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t));
    return t;
  }
  JAXNORM_DEVICE static float reciprocal(float t) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(t));
    return t;
  }
};

template <>
struct Math<double> {
  using Value = double;
  using Real = double;

  // Calls, not inlined: float64 is untuned, and these are long.
  __device__ __noinline__ static double exp2(double t) { return ::exp2(t); }
  __device__ __noinline__ static double reciprocal(double t) { return 1 / t; }
  __device__ __noinline__ static double tanh(double t) { return ::tanh(t); }
  __device__ __noinline__ static double erfc(double t) { return ::erfc(t); }
};

}  // namespace jaxnorm::gpu
