// Copies from global to shared memory that complete later. Before sm_80, and on AMD's GPUs, they
// complete at once.
#pragma once

#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {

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
  *shared = wanted ? *global : uint4{0, 0, 0, 0};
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
JAXNORM_DEVICE void prefetch_l2(const void* start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

}  // namespace jaxnorm::gpu
