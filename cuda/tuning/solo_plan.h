// Launch plans for solo row kernels (engine/solo_walk.cuh).
#pragma once

#include <algorithm>

#include "common/row_layout.h"
#include "cuda/tuning/row_tuning.h"

namespace jaxnorm::gpu {

inline constexpr int kSoloBlockThreads = 128;
// What a warp asks for at once, over all its streams. It asks for up to twice as much if that gives
// it a few turns for each load of its parameters.
inline constexpr int kSoloChunkKilobytes = 4, kFewSoloTurns = 4;

// A *turn* is a row for each lane of a warp, and a *chunk* the turns that are loaded together.
inline int solo_turns(const RowLayout& layout, int stream_bytes, const DeviceLimits& limits) {
  if (layout.groups > 1) return 1;  // A thread loads its parameters once.
  const int turn_bytes = limits.warp_size * layout.width * stream_bytes;
  const int chunk_bytes = overridden(Override::block_kilobytes, kSoloChunkKilobytes) << 10;
  const int fitting =
      std::max(chunk_bytes / turn_bytes, std::min(kFewSoloTurns, 2 * chunk_bytes / turn_bytes));
  // A small call is bound by latency, and should spread over the device.
  const int spare =
      std::min<int64_t>(layout.rows() / (limits.multiprocessors * kMaxBlockThreads), fitting);
  return std::max(1, std::min(overridden(Override::walk, spare), fitting));
}

// For a call with column sums, of which each warp stores a part: whole waves, as few as will do.
inline int64_t solo_summing_warps(int64_t chunks, int turns, int64_t resident_warps,
                                  int64_t max_parts) {
  const int64_t waves = ceil_div(chunks * turns, resident_warps * kLongestWalk);
  return std::min({chunks, waves * resident_warps, max_parts});
}

}  // namespace jaxnorm::gpu
