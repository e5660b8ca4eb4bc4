// A queue of rows on their way from memory.
#pragma once

#include "cuda/core/copies.cuh"
#include "cuda/engine/tile.cuh"
#include "cuda/engine/walk_plan.h"

namespace jaxnorm::gpu {

// Each thread copies its own packs to shared memory and reads back only those, so the queue needs
// no barrier. A warp's vectors are interleaved, which avoids bank conflicts.
template <typename Types, typename Columns, int kStreams>
class Prefetch {
  using Held = typename Columns::Held;
  static constexpr int kPacks = Held::kSize / kPackSize;

 public:
  JAXNORM_DEVICE Prefetch(const Streams& streams, uint4* shared)
      : streams_(streams),
        base_(pin_shared(shared + threadIdx.x % kWarpSize +
                         threadIdx.x / kWarpSize * (streams.queue_bytes / sizeof(uint4)))) {}

  // Starts on a row, whose first column for this thread is at `offset`. Dead packs, and a row that
  // does not exist, arrive as zeros.
  JAXNORM_DEVICE void push(const Columns& tile, int64_t offset, bool exists) {
    if (__builtin_expect(exists && offset > streams_.last_safe_offset, false)) {
      copy_with_care(tile, offset);
    } else {
      unrolled<kStreams>([&](int stream) { copy_packs(tile, stream, offset, exists); });
    }
    commit_copies();
    stage_ += streams_.stage_bytes;
    if (stage_ == streams_.queue_bytes) stage_ = 0;
  }

  // With the queue full, the stage that the next push will take holds the oldest row.
  template <bool kClears>
  JAXNORM_DEVICE void wait_for_oldest(const Columns& tile, int stages) const {
    static_assert(kMinStages == 2 && kMaxStages == 3);
    wait_for_copies<2>();
    if (stages == 2) wait_for_copies<1>();
    if (kClears && __builtin_expect(tile.has_ragged(), false)) clear_overhang(tile);
  }

  JAXNORM_DEVICE Held read_oldest(int stream) const {
    Held values;
    Types::with(streams_.buffer[stream].dtype, [&]<typename T>(T) {
      unrolled<kPacks>([&](int p) {
        const uint4* pack = slot(stream) + p * Pack<T>::kVectors * kWarpSize;
        Pack<T>::load(pack, kWarpSize).widen_to(values.pack(p));
      });
    });
    return values;
  }

 private:
  JAXNORM_DEVICE uint4* slot(int stream) const {
    const int offset = Types::kUniform ? stream * kPacks * kWarpSize * sizeof(uint4)
                                       : streams_.slot_offset[stream];
    return reinterpret_cast<uint4*>(reinterpret_cast<char*>(base_) + stage_ + offset);
  }

  // A partial pack is copied whole: the rest of it is a neighbouring row's.
  JAXNORM_DEVICE void copy_packs(const Columns& tile, int stream, int64_t offset,
                                 bool exists) const {
    const Buffer& buffer = streams_.buffer[stream];
    if (!streams_.has<Types>(stream)) return;
    Types::with_size(buffer.dtype, [&]<typename T>(T) {
      constexpr int kVectors = Pack<T>::kVectors;
      unrolled<kPacks>([&](int p) {
        const auto* source =
            reinterpret_cast<const uint4*>(buffer.as<T>() + offset + p * Columns::kPackStride);
        const bool wanted = exists && tile.is_read(p);
        unrolled<kVectors>([&](int v) {
          uint4* target = slot(stream) + (p * kVectors + v) * kWarpSize;
          copy_or_clear_async<(kVectors > 1)>(target, source + v, wanted);
        });
      });
    });
  }

  JAXNORM_DEVICE void clear_overhang(const Columns& tile) const {
    for (uint32_t packs = tile.ragged_packs(); packs; packs &= packs - 1) {
      const int p = __ffs(packs) - 1;
      const uint32_t inside = tile.valid() >> (p * kPackSize);
      unrolled<kStreams>([&](int stream) {
        const Buffer& buffer = streams_.buffer[stream];
        if (!streams_.has<Types>(stream)) return;
        Types::with_size(buffer.dtype, [&]<typename T>(T) {
          constexpr int kInVector = sizeof(uint4) / sizeof(T);
          uint4* pack = slot(stream) + p * Pack<T>::kVectors * kWarpSize;
          unrolled<kPackSize>([&](int e) {
            T* vector = reinterpret_cast<T*>(pack + e / kInVector * kWarpSize);
            if (!(inside & (1u << e))) vector[e % kInVector] = T{};
          });
        });
      });
    }
    compiler_fence();  // The elements are read back as vectors.
  }

  // For the end of the buffers and for misaligned ones. Rare, so short rather than fast.
  JAXNORM_DEVICE void copy_with_care(const Columns& tile, int64_t offset) const {
#pragma unroll 1
    for (int job = 0; job < kStreams * kPacks; ++job) {
      const int stream = job / kPacks, p = job % kPacks;
      const Buffer& buffer = streams_.buffer[stream];
      if (!buffer) continue;
      const int vectors = size_of(buffer.dtype) / 2;  // Also an element's size in 16-bit units.
      const int64_t start = offset + p * Columns::kPackStride;
      const bool whole = streams_.vectorized && start + kPackSize <= streams_.elements;
#pragma unroll 1
      for (int v = 0; v < vectors; ++v) {
        const uint16_t* source = buffer.as<uint16_t>() + start * vectors + v * kPackSize;
        uint4* target = slot(stream) + (p * vectors + v) * kWarpSize;
        if (whole) {
          copy_or_clear_async<true>(target, reinterpret_cast<const uint4*>(source),
                                    tile.is_live(p));
          continue;
        }
        uint16_t units[kPackSize] = {};
        unrolled<kPackSize>([&](int u) {
          const int element = (v * kPackSize + u) >> (vectors / 2);
          if (tile.valid() >> (p * kPackSize + element) & 1) units[u] = source[u];
        });
        uint4 vector;
        memcpy(&vector, units, sizeof vector);
        *target = vector;
      }
    }
  }

  const Streams& streams_;
  uint4* base_;
  int stage_ = 0;  // In bytes.
};

}  // namespace jaxnorm::gpu
