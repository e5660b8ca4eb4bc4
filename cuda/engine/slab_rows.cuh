// A thread's rows of a slab: where they lie, and how they come through shared memory.
//
// Each thread copies its own vectors and reads back only those, so nothing here needs a barrier.
#pragma once

#include "cuda/core/copies.cuh"
#include "cuda/core/pack.cuh"
#include "cuda/engine/column_job.h"

namespace jaxnorm::gpu {

// One number for each of a thread's columns.
template <typename T, int kCount>
struct PerColumn {
  static constexpr int kSize = kCount;

  T element[kCount];

  JAXNORM_DEVICE T& operator[](int i) { return element[i]; }
  JAXNORM_DEVICE const T& operator[](int i) const { return element[i]; }
};

// A block's place in the problem.
struct SlabPlace {
  uint32_t outer;
  int slab;
  int part;
  int first_channel;
  int channels;
  int first_row;
  int rows;
  int64_t offset;  // Of its first value.

  JAXNORM_DEVICE SlabPlace(const SlabLaunch& launch, bool backwards) {
    const SlabPlan& plan = launch.plan;
    const uint32_t block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const uint32_t in_outer = block % launch.by_outer;
    const int fast = in_outer % launch.by_fastest, slow = in_outer / launch.by_fastest;
    outer = block / launch.by_outer;
    slab = launch.parts_first ? slow : fast;
    part = launch.parts_first ? fast : slow;
    first_channel = slab * plan.slab_channels;
    channels = lesser(plan.slab_channels, launch.channels - first_channel);
    first_row = part % launch.by_plane * plan.part_rows;
    rows = lesser(plan.part_rows, plan.rows - first_row);
    offset = outer * launch.outer_stride + part / launch.by_plane * launch.plane_stride +
             first_channel * launch.layout.after + first_row * launch.row_stride;
  }

  JAXNORM_DEVICE bool has_last_row(const SlabPlan& plan) const {
    return first_row + rows == plan.rows;
  }
};

// With kLean, the rows are resident and every stream is present.
template <typename Types, int kVector, int kStreams, bool kLean>
class SlabRows {
  using Real = typename Types::Real;
  // A vector as it is stored, or a single element that has been widened.
  using Slot = std::conditional_t<kVector == 1, Real, uint4>;
  template <typename T>
  using Bits = std::conditional_t<kVector * sizeof(T) == sizeof(uint4), uint4, uint2>;

 public:
  using Held = PerColumn<Real, kVector>;

  class Row {
   public:
    JAXNORM_DEVICE Row(const SlabRows& rows, Slot* slot, int64_t offset, uint32_t index)
        : rows_(rows), slot_(slot), offset_(offset), index_(index) {}

    JAXNORM_DEVICE uint32_t index() const { return index_; }

    // Anything, for a thread beyond the last channel.
    JAXNORM_DEVICE Held read(int stream) const {
      const Slot* slot = rows_.in_stream(slot_, stream);
      Held values;
      if constexpr (kVector == 1) {
        values[0] = *slot;
      } else {
        Types::with(rows_.launch_.streams[stream].dtype, [&]<typename T>(T) {
          values = widened<T>(*reinterpret_cast<const Bits<T>*>(slot));
        });
      }
      return values;
    }

    // Changes what a later pass reads.
    JAXNORM_DEVICE void replace(int stream, const Held& values) const {
      static_assert(kLean);
      Types::with({},
                  [&]<typename T>(T) { *rows_.in_stream(slot_, stream) = narrowed<T>(values); });
    }

    // Puts something small in the place of the first stream's values.
    template <typename T>
    JAXNORM_DEVICE void leave(T value) const {
      static_assert(kLean && sizeof(T) <= sizeof(Slot));
      compiler_fence();  // The place was read as another type.
      *reinterpret_cast<T*>(slot_) = value;
    }

    JAXNORM_DEVICE void write(const Buffer& result, const Held& values) const {
      Types::with(result.dtype, [&]<typename T>(T) {
        T* const target = result.as<T>() + offset_;
        if constexpr (kVector > 1) {
          store_vector_if(rows_.is_live_, reinterpret_cast<Bits<T>*>(target), narrowed<T>(values));
        } else if (rows_.is_live_) {
          *target = narrow<T>(values[0]);
        }
      });
    }

   private:
    const SlabRows& rows_;
    Slot* slot_;
    int64_t offset_;
    uint32_t index_;
  };

  // Starts on the first chunk at once. With `every_lane`, threads beyond the last channel walk too.
  JAXNORM_DEVICE SlabRows(const SlabLaunch& launch, const SlabPlace& place, void* shared,
                          bool every_lane)
      : launch_(launch), slots_(static_cast<Slot*>(shared) + threadIdx.x) {
    const SlabPlan& plan = launch.plan;
    const int row_lane = threadIdx.x / launch.by_lanes,
              column = threadIdx.x % launch.by_lanes * kVector;
    const int channel = column / launch.by_run, in_channel = column % launch.by_run;
    const int rows = place.rows - (place.has_last_row(plan) && in_channel >= launch.last_run);
    is_live_ = channel < place.channels;
    const bool walks = row_lane < plan.row_lanes && (is_live_ || every_lane);
    count_ = walks ? (rows - row_lane + plan.row_lanes - 1) / launch.by_row_lanes : 0;
    first_row_ = place.first_row + row_lane;
    number_index_ = plan.planar ? channel * kVector : column;
    start_ =
        place.offset + row_lane * launch.row_stride + channel * launch.layout.after + in_channel;
    fetch(slots_, start_, count_);
  }

  JAXNORM_DEVICE bool is_live() const { return is_live_; }
  // Where the thread's columns are in a list of numbers.
  JAXNORM_DEVICE int number_index() const { return number_index_; }

  template <typename Body>
  JAXNORM_DEVICE void for_each(Body body) {
    const SlabPlan& plan = launch_.plan;
    int64_t offset = start_;
    int index = first_row_;
    const auto visit = [&](Slot* slot, int rows) {
#pragma unroll 1
      for (; rows > 0; --rows) {
        body(Row(*this, slot, offset, index));
        offset += launch_.walk_stride;
        slot += plan.threads;
        index += plan.row_lanes;
      }
    };
    if constexpr (kLean) {
      wait_for_copies<0>();
      visit(slots_, count_);
    } else {
      if (is_spent_) fetch(slots_, start_, count_);
      is_spent_ = !plan.resident;
      for (int left = count_, stage = 0; left > 0; left -= plan.chunk_rows) {
        Slot* const slot = slots_ + stage;
        stage = plan.chunk_rows * plan.threads - stage;
        fetch(slots_ + stage, offset + plan.chunk_rows * launch_.walk_stride,
              left - plan.chunk_rows);
        wait_for_copies<1>();
        visit(slot, lesser(left, plan.chunk_rows));
      }
    }
  }

 private:
  template <typename T>
  JAXNORM_DEVICE static Held widened(Bits<T> bits) {
    Held values;
    if constexpr (sizeof(T) == 2) {
      const auto words = bits_as<PerColumn<uint32_t, kVector / 2>>(bits);
      unrolled<kVector / 2>([&](int w) {
        const float2 pair = T::widen(words[w]);
        values[2 * w] = pair.x;
        values[2 * w + 1] = pair.y;
      });
    } else {
      values = bits_as<Held>(bits);
    }
    return values;
  }

  template <typename T>
  JAXNORM_DEVICE static Bits<T> narrowed(const Held& values) {
    if constexpr (sizeof(T) == 2) {
      PerColumn<uint32_t, kVector / 2> words;
      unrolled<kVector / 2>([&](int w) { words[w] = T::narrow(values[2 * w], values[2 * w + 1]); });
      return bits_as<Bits<T>>(words);
    } else {
      return bits_as<Bits<T>>(values);
    }
  }

  JAXNORM_DEVICE Slot* in_stream(Slot* slot, int stream) const {
    return stream == 0 ? slot
                       : reinterpret_cast<Slot*>(reinterpret_cast<char*>(slot) +
                                                 launch_.stream_offset[stream]);
  }

  // Asks for the next chunk of the `left` rows from `offset` on, if there are any.
  JAXNORM_DEVICE void fetch(Slot* first_slot, int64_t offset, int left) const {
    const int rows = is_live_ ? lesser(left, launch_.plan.chunk_rows) : 0;
    unrolled<kStreams>([&](int stream) {
      const Buffer& buffer = launch_.streams[stream];
      if (rows <= 0 || (!kLean && stream > 0 && !buffer)) return;
      Types::with(buffer.dtype, [&]<typename T>(T) {
        Slot* slot = in_stream(first_slot, stream);
        const T* source = buffer.as<T>() + offset;
        // Single elements are plain loads, which overlap only if they are unrolled.
        constexpr int kTogether = kVector == 1 ? 4 : 2;
#pragma unroll kTogether
        for (int row = 0; row < rows;
             ++row, slot += launch_.plan.threads, source += launch_.walk_stride) {
          if constexpr (kVector == 1) {
            using Word = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
            *slot = widen(bits_as<T>(load_global(reinterpret_cast<const Word*>(source))));
          } else {
            copy_async(reinterpret_cast<Bits<T>*>(slot), reinterpret_cast<const Bits<T>*>(source));
          }
        }
      });
    });
    commit_copies();
  }

  const SlabLaunch& launch_;
  Slot* const slots_;
  int64_t start_;
  int first_row_;
  int count_;
  int number_index_;
  bool is_live_;
  bool is_spent_ = false;
};

}  // namespace jaxnorm::gpu
