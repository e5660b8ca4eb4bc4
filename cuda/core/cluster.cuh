// Messages between the blocks of a cluster (sm_90 and later). Plans for older cards use none.
#pragma once

#include "cuda/core/limits.h"
#include "cuda/core/team.cuh"

namespace jaxnorm::gpu {

// A barrier for all of a cluster's threads, which orders their shared memory.
JAXNORM_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  // The barrier's own fence would also wait for every store to global memory.
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
#elif __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another of the cluster's blocks.
template <typename T>
JAXNORM_DEVICE const T* in_cluster_block(const T* shared, uint32_t block) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(block));
#endif
  return shared;
}

// An all-reduce of one small message from each block of a cluster.
//
// A cluster barrier would do, but its fence waits for the block's loads and stores in flight. These
// messages are `st.async` stores that complete on an mbarrier, and order nothing else.
class ClusterAllReduce {
 public:
  static constexpr int kMessageWords = 16;

  // Double-buffered: a block may run one exchange ahead of its slowest peer.
  struct Storage {
    uint64_t arrived[2];
    alignas(16) uint32_t inbox[2][kMaxClusterBlocks][kMessageWords];
  };

  JAXNORM_DEVICE explicit ClusterAllReduce(Storage& storage) : storage_(storage) {}

  // Every thread of the cluster calls this once, before the first exchange.
  JAXNORM_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      // Unrolled: the compiler counts a kernel's mbarriers for compute-sanitizer by these
      // instructions.
      unrolled<2>([&](int side) {
        asm volatile(
            "mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address_of(&storage_.arrived[side])));
      });
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    sync_block();
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
#endif
  }

  // Merges the summaries of all `blocks`. All of a block's threads hold its own.
  // A block barrier must separate two calls: it is what frees the inbox of the one before.
  // `wait_for` explains kFences.
  template <bool kFences, typename Summary>
  JAXNORM_DEVICE Summary merge_all(Summary summary, int block, int blocks) {
    const int sender = threadIdx.x & (~0u >> __clz(blocks - 1));
    summary = exchange<kFences>(summary, block, blocks, sender);
    return merge_lanes(sender < blocks ? summary : Summary{}, blocks);
  }

 private:
  // Posts `message`, and returns that of block `sender`.
  template <bool kFences, typename Message>
  JAXNORM_DEVICE Message exchange(Message message, int block, int blocks, int sender) {
#if __CUDA_ARCH__ >= 900
    constexpr int kWords = sizeof(Message) / 4;
    static_assert(kWords <= kMessageWords);
    const int side = exchanges_ & 1, phase = (exchanges_ >> 1) & 1;
    ++exchanges_;
    const uint32_t arrived = address_of(&storage_.arrived[side]);
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrived),
                   "r"(blocks * kWords * 4)
                   : "memory");
    }
    if (threadIdx.x < blocks) {
      uint32_t words[kWords];
      memcpy(words, &message, sizeof message);
      const uint32_t inbox = in_block(threadIdx.x, address_of(storage_.inbox[side][block]));
      const uint32_t counter = in_block(threadIdx.x, arrived);
      unrolled<kWords>([&](int i) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                inbox + 4 * i),
            "r"(words[i]), "r"(counter)
            : "memory");
      });
    }
    sync_warp();  // No lane may spin while another has yet to send.
    wait_for<kFences>(arrived, phase);
    message = *reinterpret_cast<const Message*>(storage_.inbox[side][sender]);
#endif
    return message;
  }

#if __CUDA_ARCH__ >= 900
  JAXNORM_DEVICE static uint32_t address_of(const void* shared) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  }

  JAXNORM_DEVICE static uint32_t in_block(uint32_t block, uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
  }

  // st.async releases at the cluster's scope, so the wait must acquire at that scope. Doing so in
  // the wait empties L1. A fence after it does not, but waits for the thread's loads in flight.
  template <bool kFences>
  JAXNORM_DEVICE static void wait_for(uint32_t barrier, int phase) {
    uint32_t passed;
#define JAXNORM_WAIT(order)                                                      \
  do {                                                                           \
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity." order               \
                 ".cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" \
                 : "=r"(passed)                                                  \
                 : "r"(barrier), "r"(phase)                                      \
                 : "memory");                                                    \
  } while (!passed)
    if constexpr (!kFences || CUDART_VERSION < 12080) {
      JAXNORM_WAIT("acquire");
    } else {
      JAXNORM_WAIT("relaxed");
      asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    }
#undef JAXNORM_WAIT
  }
#endif

  Storage& storage_;
  int exchanges_ = 0;
};

}  // namespace jaxnorm::gpu
