// Which columns a thread owns, and how it reads and writes them.
#pragma once

#include "common/row_layout.h"
#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// Packs start at multiples of 8 in the whole array. With an odd width the first and last therefore
// hang over the row's ends: they are *partial*. Packs wholly outside the row are *dead*.
template <typename Real, int kPacks, int kLanes>
class Tile {
 public:
  using Fragment = Values<Real, kPacks>;
  static constexpr int kPackStride = Runs<kPacks, kLanes>::kPackStride;

  // The distance from the thread's first column to its element i.
  JAXNORM_DEVICE static constexpr int distance(int i) {
    return i / kPackSize * kPackStride + i % kPackSize;
  }

  // `lead` is how far before the row's start the first pack starts. Packs from the column
  // `read_end` on are not read.
  JAXNORM_DEVICE Tile(int tile_width, int64_t width, int tile, int rank, int lead, bool vectorized,
                      int64_t read_end) {
    const int64_t start = int64_t{tile} * tile_width - lead;
    begin_ = greater<int64_t>(start, 0);
    size_ = greater<int64_t>(lesser(start + tile_width, width) - begin_, 0);
    first_ = static_cast<int>(start - begin_) + Runs<kPacks, kLanes>::first_column(rank);
    if (vectorized && first_ >= 0 && first_ + distance(Fragment::kSize - 1) < size_) {
      valid_ = Fragment::kEveryElement;
      flags_ = kEveryPack << kLive | kEveryPack << kWhole;
    } else {
      unrolled<kPacks>([&](int p) {
        const uint32_t bits = pack_bits(first_ + p * kPackStride, size_);
        const bool live = bits != 0, whole = vectorized && bits == 0xffu;
        valid_ |= bits << (p * kPackSize);
        flags_ |= (live << kLive | whole << kWhole | (live && !whole) << kRagged) << p;
      });
    }
    unrolled<kPacks>([&](int p) {
      if (is_live(p) && first_column() + p * kPackStride < read_end) flags_ |= 1u << (kRead + p);
    });
    valid_ = pin(valid_);
  }

  // Call once in each row. It stops the compiler from hoisting each test of flags_ into a register
  // of its own.
  JAXNORM_DEVICE void refresh() { flags_ = opaque(flags_); }

  JAXNORM_DEVICE int64_t begin() const { return begin_; }  // The tile's first column.
  JAXNORM_DEVICE int size() const { return size_; }
  JAXNORM_DEVICE int64_t first_column() const { return begin_ + first_; }  // This thread's.
  JAXNORM_DEVICE uint32_t valid() const { return opaque(valid_); }  // A bit for each element.
  JAXNORM_DEVICE bool is_live(int pack) const { return has(kLive, pack); }
  JAXNORM_DEVICE bool is_read(int pack) const { return has(kRead, pack); }

  // Whether this thread issues its block's L2 prefetches. As a bit of flags_, it takes no register.
  JAXNORM_DEVICE void set_prefetches(bool leads) { flags_ = pin(flags_ | leads << kPrefetches); }
  JAXNORM_DEVICE bool prefetches() const { return has(kPrefetches, 0); }

  JAXNORM_DEVICE bool has_ragged() const { return flags_ >= 1u << kRagged; }
  JAXNORM_DEVICE uint32_t ragged_packs() const { return flags_ >> kRagged; }

  // Calls `body(i, column - begin())` for each of the thread's columns.
  template <typename Body>
  JAXNORM_DEVICE void for_columns(Body body) const {
    const uint32_t bits = valid();
    unrolled<Fragment::kSize>([&](int i) {
      if (bits >> i & 1) body(i, first_ + distance(i));
    });
  }

  // Sets the elements of partial packs that lie outside the row.
  JAXNORM_DEVICE void fill_overhang(Fragment& values, Real filler) const {
    for_ragged([&](int i, bool inside) { values[i] = inside ? values[i] : filler; });
  }

  // The thread's columns of a vector, straight from memory. Outside the row they are 0.
  JAXNORM_DEVICE Fragment load(const Parameter& vector, int64_t offset) const {
    Fragment values;
    AnyType<Real>::with(vector.dtype, [&]<typename T>(T) {
      const T* source = vector.as<T>() + offset + first_column() * vector.column_stride;
      const bool aligned = reinterpret_cast<uintptr_t>(source) % sizeof(uint4) == 0;
      // All loads come before any conversion, which would wait for its own.
      if (aligned && vector.column_stride == 1 && !has_ragged()) {
        Pack<T> packs[kPacks] = {};
        unrolled<kPacks>([&](int p) {
          if (is_live(p)) packs[p] = Pack<T>::load(source + p * kPackStride);
        });
        unrolled<kPacks>([&](int p) { packs[p].widen_to(values.pack(p)); });
      } else if (vector.column_stride == 1) {
        const uint32_t bits = valid();
        T stored[Fragment::kSize] = {};
        unrolled<Fragment::kSize>([&](int i) {
          if (bits >> i & 1) stored[i] = source[distance(i)];
        });
        unrolled<Fragment::kSize>([&](int i) { values[i] = widen(stored[i]); });
      } else {
        const Real value = widen(*source);
        const uint32_t bits = valid();
        unrolled<Fragment::kSize>([&](int i) { values[i] = bits >> i & 1 ? value : 0; });
      }
    });
    return values;
  }

  // The same for booleans, as a bit for each element.
  JAXNORM_DEVICE uint32_t load_bits(const Parameter& vector, int64_t offset) const {
    const uint8_t* source = vector.as<uint8_t>() + offset + first_column() * vector.column_stride;
    if (vector.column_stride == 0) return *source ? valid() : 0;
    if (reinterpret_cast<uintptr_t>(source) % sizeof(uint2) == 0 && !has_ragged()) {
      return load_flags<kPacks>(source, kPackStride, [&](int p) { return is_live(p); });
    }
    const uint32_t inside = valid();
    uint8_t stored[Fragment::kSize] = {};
    unrolled<Fragment::kSize>([&](int i) {
      if (inside >> i & 1) stored[i] = source[distance(i)];
    });
    uint32_t bits = 0;
    unrolled<Fragment::kSize>([&](int i) { bits |= (stored[i] & 1u) << i; });
    return bits;
  }

  // A bit for each element whose column is below `end`.
  JAXNORM_DEVICE uint32_t bits_below(int64_t end) const {
    constexpr int64_t kReach = kPacks * kPackStride;
    const int ahead = lesser(greater<int64_t>(end - first_column(), 0), kReach);
    uint32_t bits = 0;
    unrolled<kPacks>([&](int p) { bits |= pack_bits(p * kPackStride, ahead) << p * kPackSize; });
    return bits;
  }

  // `target` points at the thread's first column. The whole warp calls it.
  template <typename T>
  JAXNORM_DEVICE void store_if(bool wanted, T* target, const Fragment& values) const {
    if constexpr (sizeof(T) == 4) store_by_lines(wanted, target, values);
    if (!wanted) return;
    Pack<T> packs[kPacks];
    unrolled<kPacks>([&](int p) {
      packs[p] = Pack<T>::from(values.pack(p));
      if (sizeof(T) != 4) packs[p].store_if(has(kWhole, p), target + p * kPackStride);
    });
    for_ragged([&](int i, bool inside) {
      if (inside) target[distance(i)] = packs[i / kPackSize][i % kPackSize];
    });
  }

  JAXNORM_DEVICE void store_bytes(uint8_t* target, const uint32_t (&words)[2 * kPacks]) const {
    unrolled<kPacks>([&](int p) {
      auto* pack = reinterpret_cast<uint2*>(target + p * kPackStride);
      store_vector_if(has(kWhole, p), pack, uint2{words[2 * p], words[2 * p + 1]});
    });
    for_ragged([&](int i, bool inside) {
      if (inside) target[distance(i)] = words[i / 4] >> i % 4 * 8;
    });
  }

 private:
  // Where a kind's bits, one for each pack, start in flags_. A live pack is stored whole, or else
  // is ragged: partial, or in a misaligned buffer.
  enum Kind { kLive = 0, kRead = 4, kWhole = 8, kPrefetches = 15, kRagged = 16 };
  static constexpr uint32_t kEveryPack = (1u << kPacks) - 1;

  JAXNORM_DEVICE bool has(Kind kind, int pack) const { return flags_ & (1u << (kind + pack)); }

  // A float32 pack is two vectors, so each store of a warp would write every other vector, which
  // takes a quarter longer. Lanes four apart therefore swap one vector, and each store covers whole
  // cache lines.
  JAXNORM_DEVICE void store_by_lines(bool wanted, float* target, const Fragment& values) const {
    constexpr int kApart = kRunLanes / 2;
    const bool upper = threadIdx.x & kApart;
    const uint32_t own_flags = wanted ? flags_ : 0, other_flags = shuffle_xor(own_flags, kApart);
    uint4 *const own = reinterpret_cast<uint4*>(target), *const other = shuffle_xor(own, kApart);
    uint4 *const first = upper ? other + 1 : own, *const second = upper ? own + 1 : other;
    const uint32_t first_flags = upper ? other_flags : own_flags;
    const uint32_t second_flags = upper ? own_flags : other_flags;
    unrolled<kPacks>([&](int p) {
      const Pack<float> pack = Pack<float>::from(values.pack(p));
      const uint4 low = pack.vector[0], high = pack.vector[1];
      const uint4 traded = shuffle_xor(select(upper, low, high), kApart);
      const int at = p * kPackStride * sizeof(float) / sizeof(uint4);
      store_vector_if(first_flags >> (kWhole + p) & 1, first + at, select(upper, traded, low));
      store_vector_if(second_flags >> (kWhole + p) & 1, second + at, select(upper, high, traded));
    });
  }

  // Word by word: a choice between the vectors themselves would put them in local memory.
  JAXNORM_DEVICE static uint4 select(bool first, uint4 a, uint4 b) {
    return {first ? a.x : b.x, first ? a.y : b.y, first ? a.z : b.z, first ? a.w : b.w};
  }

  template <typename Body>
  JAXNORM_DEVICE void for_ragged(Body body) const {
    if (__builtin_expect(!has_ragged(), true)) return;
    const uint32_t bits = valid();
    unrolled<kPacks>([&](int p) {
      if (!has(kRagged, p)) return;
      unrolled<kPackSize>([&](int e) { body(p * kPackSize + e, bits >> (p * kPackSize + e) & 1); });
    });
  }

  int64_t begin_;
  int size_;
  int first_;  // Relative to begin_; negative when the thread's first pack hangs over.
  uint32_t valid_ = 0;
  uint32_t flags_ = 0;
};

}  // namespace jaxnorm::gpu
