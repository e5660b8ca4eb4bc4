// Messages between the blocks of a cluster (sm_90 and later). Plans for older cards use none.
#pragma once

#include "cuda/core/team.cuh"
#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

// A barrier for all of a cluster's threads, which orders their shared memory.
JAXNORM_DEVICE void meet_cluster() {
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

// Lets every block of a cluster see one small message from each.
//
// A cluster barrier would do, but its fence waits for the block's loads and stores in flight. These
// messages count themselves in on an mbarrier instead, and order nothing else.
class ClusterMail {
 public:
  static constexpr int kMessageWords = 16;

  // Two of everything: a block may run one exchange ahead of its slowest peer.
  struct Storage {
    uint64_t arrived[2];
    alignas(16) uint32_t inbox[2][kMaxClusterBlocks][kMessageWords];
  };

  JAXNORM_DEVICE explicit ClusterMail(Storage& storage) : storage_(storage) {}

  // Every thread of the cluster calls this once, before the first exchange.
  JAXNORM_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      // One instruction for each: that is how the compiler counts them for compute-sanitizer.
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
  template <typename Summary>
  JAXNORM_DEVICE Summary merge_all(Summary summary, int block, int blocks) {
    const int sender = threadIdx.x & (~0u >> __clz(blocks - 1));
    summary = exchange(summary, block, blocks, sender);
    return merge_lanes(sender < blocks ? summary : Summary{}, blocks);
  }

 private:
  // Posts `message`, and returns that of block `sender`.
  template <typename Message>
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
    while (!has_passed(arrived, phase)) {
    }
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

  JAXNORM_DEVICE static bool has_passed(uint32_t barrier, int phase) {
    uint32_t passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.u32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(phase)
        : "memory");
    return passed;
  }
#endif

  Storage& storage_;
  int exchanges_ = 0;
};

}  // namespace jaxnorm::gpu
