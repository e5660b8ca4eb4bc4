// Short-lived blocks ask L2 for what later blocks will read.
//
// Memory then streams in order, whatever the shape of a block's own share, and goes on streaming
// while blocks start, reduce and wait for each other.
#pragma once

#include <atomic>

#include "common/buffer.h"
#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

// For sweeps and tests. 0 leaves the choice to the tuning, and a negative number turns it off.
inline std::atomic<int> forced_read_ahead_kilobytes;

// How far ahead, over all of a launch's inputs: more than arrives during one wait for memory, and
// little enough to stay in L2 beside the results.
inline int64_t read_ahead_bytes(const DeviceLimits& limits) {
  const int64_t forced = forced_read_ahead_kilobytes.load(std::memory_order_relaxed);
  return forced ? greater<int64_t>(forced << 10, 0) : limits.cache_bytes / 10;
}

// For a grid that goes through an array from start to end: block i asks for piece i.
struct ReadAhead {
  const char* start;
  uint32_t piece_bytes;
  uint32_t pieces;
};

inline ReadAhead plan_read_ahead(Buffer array, int64_t elements, int64_t blocks, int64_t lead) {
  constexpr int kAlignment = 16;
  const int64_t bytes = array ? elements * size_of(array.dtype) : 0;
  const int64_t piece = bytes / blocks / kAlignment * kAlignment;
  if (piece == 0 || piece > lead || bytes < 2 * lead ||
      reinterpret_cast<uintptr_t>(array.data) % kAlignment != 0) {
    return {};
  }
  const int64_t skipped = lead / piece;
  return {array.as<char>() + skipped * piece, static_cast<uint32_t>(piece),
          static_cast<uint32_t>(blocks - skipped)};
}

}  // namespace jaxnorm::gpu
