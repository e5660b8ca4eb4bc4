// Tiles: runs of neighbouring values, and how both engines write and prefetch them.
#pragma once

#include "cpu/core/convert.h"
#include "cpu/core/loops.h"
#include "cpu/engine/sizes.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

struct Tile {
  int64_t column;  // The first.
  int64_t offset;  // Of that column, in an array of x's shape.
  int size;
};

// Room for a tile. It is left uninitialised.
template <typename Real>
struct Scratch {
  Scratch() {}
  alignas(64) Real values[kTileWidth];
};

// Inputs that will be needed soon. Addresses, not pointers: they may lie beyond the arrays' ends,
// and a prefetch never faults.
template <int kStreams>
class Lookahead {
 public:
  JAXNORM_INLINE Lookahead(const Buffer* streams, int64_t offset) {
    for (int s = 0; s < kStreams; ++s) {
      const Buffer& stream = streams[s] ? streams[s] : streams[0];
      element_bytes_[s] = size_of(stream.dtype);
      start_[s] = reinterpret_cast<uintptr_t>(stream.data) + offset * element_bytes_[s];
    }
  }

  JAXNORM_INLINE void fetch(int index) const {
    for (int s = 0; s < kStreams; ++s) {
      __builtin_prefetch(reinterpret_cast<const void*>(start_[s] + index * element_bytes_[s]), 0,
                         2);
    }
  }

 private:
  uintptr_t start_[kStreams];
  uintptr_t element_bytes_[kStreams];
};

// With kPeels, large results bypass the caches also where tiles do not start at a cache line. That
// asks for values at any index, and costs short rows a tenth of their speed.
template <typename Real, bool kPeels>
class TileWriter {
  static constexpr int kLine = 64 / sizeof(Real);

 public:
  explicit TileWriter(bool streaming) : streaming_(streaming) {}

  // Takes `value(place)` over the tile, and stores it if the result is wanted.
  template <int kStreams, typename Value>
  JAXNORM_INLINE void write(const Buffer& result, Tile tile, Lookahead<kStreams> lookahead,
                            Value value) {
    const bool in_place = result && size_of(result.dtype) == sizeof(Real);
    Real* const target = in_place ? result.as<Real>() + tile.offset : converted_.values;
    const auto write_run = [&](int begin, int end, bool streaming) {
      for_vectors<Real>(begin, end, [&](auto at) {
        lookahead.fetch(at.index);
        const Vector<Real> vector = value(at);
        if (at.kWhole && streaming) return store_streaming(target + at.index, vector);
        at.store(target, vector);
      });
    };
    // Whole cache lines only: one that also took an ordinary store would be written twice.
    const uintptr_t address = reinterpret_cast<uintptr_t>(target);
    const bool streams = in_place && streaming_;
    const bool whole_lines = (address | tile.size * sizeof(Real)) % 64 == 0;
    if constexpr (kPeels) {
      const int head = -address / sizeof(Real) % kLine;
      const bool peels = streams && (whole_lines || tile.size >= 32 * kLine);
      const int last_line_end = tile.size - (tile.size - head) % kLine;
      for (int begin = 0, end; begin < tile.size; begin = end) {
        const bool streaming = peels && begin == head;
        end = streaming ? last_line_end : peels && begin < head ? head : tile.size;
        write_run(begin, end, streaming);
      }
    } else {
      write_run(0, tile.size, streams && whole_lines);
    }
    if (result && !in_place) {
      narrow(result.dtype, target, tile.size,
             result.as<char>() + tile.offset * size_of(result.dtype));
    }
  }

 private:
  const bool streaming_;
  Scratch<Real> converted_;
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
