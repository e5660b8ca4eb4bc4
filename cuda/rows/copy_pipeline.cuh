// Asynchronous copies of a team's next rows, from global to shared memory.
#pragma once

#include "cuda/core/copies.cuh"
#include "cuda/rows/plans.h"
#include "cuda/rows/tile.cuh"

namespace jaxnorm::gpu {

// Each thread copies its own packs to shared memory and reads back only those, so this needs
// no barrier. A warp's vectors are interleaved, which avoids bank conflicts.
template <typename Types, typename Columns, int kInputs, bool kPitched>
class CopyPipeline {
  using Fragment = typename Columns::Fragment;
  static constexpr int kPacks = Fragment::kSize / kPackSize;

 public:
  JAXNORM_DEVICE CopyPipeline(const Inputs& inputs, uint4* shared)
      : inputs_(inputs),
        base_(pin_shared(shared + threadIdx.x % kWarpSize +
                         threadIdx.x / kWarpSize * (inputs.pipeline_bytes / sizeof(uint4)))) {}

  // Starts copying a row, whose first column for this thread is at `offset`. Packs outside the row,
  // and a row that does not exist, arrive as zeros.
  JAXNORM_DEVICE void push(const Columns& tile, int64_t offset, bool exists) {
    if (__builtin_expect(exists && offset > inputs_.last_safe_offset, false)) {
      copy_guarded(tile, offset);
    } else {
      unrolled<kInputs>([&](int input) { copy_packs(tile, input, offset, exists); });
    }
    commit_copies();
    stage_ += inputs_.stage_bytes;
    if (stage_ == inputs_.pipeline_bytes) stage_ = 0;
  }

  // With the pipeline full, the stage that the next push will take holds the oldest row.
  template <bool kClears>
  JAXNORM_DEVICE void wait_for_oldest(const Columns& tile, int stages) const {
    static_assert(kMinStages == 2 && kMaxStages == 3);
    wait_for_copies<2>();
    if (stages == 2) wait_for_copies<1>();
    if (kClears && __builtin_expect(tile.has_ragged(), false)) clear_overhang(tile);
  }

  JAXNORM_DEVICE Fragment read_oldest(int input) const {
    Fragment values;
    Types::with(inputs_.buffer[input].dtype, [&]<typename T>(T) {
      unrolled<kPacks>([&](int p) {
        const uint4* pack = slot(input) + p * Pack<T>::kVectors * kWarpSize;
        Pack<T>::load(pack, kWarpSize).widen_to(values.pack(p));
      });
    });
    return values;
  }

 private:
  JAXNORM_DEVICE uint4* slot(int input) const {
    // An absent input takes no room, so a slot's place is fixed only if all before it are required.
    const int offset = Types::kUniform && input <= kRequiredInputs
                           ? input * kPacks * kWarpSize * sizeof(uint4)
                           : inputs_.slot_offset[input];
    return reinterpret_cast<uint4*>(reinterpret_cast<char*>(base_) + stage_ + offset);
  }

  // A partial pack is copied whole: the rest of it is a neighbouring row's.
  JAXNORM_DEVICE void copy_packs(const Columns& tile, int input, int64_t offset,
                                 bool exists) const {
    const Buffer& buffer = inputs_.buffer[input];
    if (!inputs_.has<Types>(input)) return;
    if (kPitched) offset = buffer.pitched(offset, tile.first_column());
    Types::with_size(buffer.dtype, [&]<typename T>(T) {
      constexpr int kVectors = Pack<T>::kVectors;
      unrolled<kPacks>([&](int p) {
        const auto* source =
            reinterpret_cast<const uint4*>(buffer.as<T>() + offset + p * Columns::kPackStride);
        const bool wanted = exists && tile.is_read(p);
        unrolled<kVectors>([&](int v) {
          uint4* target = slot(input) + (p * kVectors + v) * kWarpSize;
          copy_or_clear_async<(kVectors > 1)>(target, source + v, wanted);
        });
      });
    });
  }

  JAXNORM_DEVICE void clear_overhang(const Columns& tile) const {
    for (uint32_t packs = tile.ragged_packs(); packs; packs &= packs - 1) {
      const int p = __ffs(packs) - 1;
      const uint32_t inside = tile.valid() >> (p * kPackSize);
      unrolled<kInputs>([&](int input) {
        const Buffer& buffer = inputs_.buffer[input];
        if (!inputs_.has<Types>(input)) return;
        Types::with_size(buffer.dtype, [&]<typename T>(T) {
          constexpr int kInVector = sizeof(uint4) / sizeof(T);
          uint4* pack = slot(input) + p * Pack<T>::kVectors * kWarpSize;
          unrolled<kPackSize>([&](int e) {
            T* vector = reinterpret_cast<T*>(pack + e / kInVector * kWarpSize);
            if (!(inside & (1u << e))) vector[e % kInVector] = T{};
          });
        });
      });
    }
    compiler_fence();  // The elements are read back as vectors.
  }

  // Reads nothing outside the row: for the end of a buffer, and for a misaligned one. That is rare,
  // so this is compact and not fast.
  JAXNORM_DEVICE void copy_guarded(const Columns& tile, int64_t offset) const {
#pragma unroll 1
    for (int job = 0; job < kInputs * kPacks; ++job) {
      const int input = job / kPacks, p = job % kPacks;
      const Buffer& buffer = inputs_.buffer[input];
      if (!buffer) continue;
      const int vectors = size_of(buffer.dtype) / 2;  // Also an element's size in 16-bit units.
      int64_t start = offset + p * Columns::kPackStride;
      const bool whole = inputs_.vectorized && start + kPackSize <= inputs_.elements;
      if (kPitched) start = buffer.pitched(offset, tile.first_column()) + p * Columns::kPackStride;
#pragma unroll 1
      for (int v = 0; v < vectors; ++v) {
        const uint16_t* source = buffer.as<uint16_t>() + start * vectors + v * kPackSize;
        uint4* target = slot(input) + (p * vectors + v) * kWarpSize;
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

  const Inputs& inputs_;
  uint4* base_;
  int stage_ = 0;  // In bytes.
};

}  // namespace jaxnorm::gpu
