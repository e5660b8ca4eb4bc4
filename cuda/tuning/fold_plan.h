// Launch plans for folds: reductions of rows that write nothing of x's shape.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "common/row_workspace.h"
#include "cuda/tuning/limits.h"
#include "cuda/tuning/overrides.h"

namespace jaxnorm::gpu {

inline constexpr int kMaxFoldThreads = 256;

// About how many packs a thread takes. Many pay for merging its summary with the team's, and few
// keep the device full. With the steady number, the order of a row's sums depends on its width
// alone.
inline constexpr int kSteadyFoldPacks = 32, kMostFoldPacks = 64;

inline int fold_packs_for(int64_t values, const DeviceLimits& limits) {
  const int64_t threads = int64_t{limits.multiprocessors} * 1536;  // Two waves.
  return std::bit_floor<uint64_t>(
      std::clamp<int64_t>(values / kPackSize / threads, 8, kMostFoldPacks));
}

struct FoldPlan {
  int team;  // A power of two.
  int threads;
  int chunk_packs;
  int64_t chunks;  // In a row. Several take a block each, and are merged by a second launch.
};

inline FoldPlan plan_fold(int64_t width, int value_bytes, int thread_packs) {
  thread_packs = overridden(Override::fold_packs, thread_packs);
  const int64_t packs =
      ceil_div<int64_t>(width + (width % kPackSize ? kPackSize - 1 : 0), kPackSize);
  // A narrow row costs less than its merge and its finish, so one thread takes it all.
  const int64_t row_bytes = packs * kPackSize * value_bytes;
  const int least = row_bytes <= 256 ? 1 : row_bytes <= 512 ? 2 : kMinTeam;
  const int team =
      std::clamp<uint64_t>(std::bit_ceil<uint64_t>(packs / thread_packs), least, kMaxFoldThreads);
  const int64_t chunks =
      ceil_div<int64_t>(packs, kMaxFoldThreads * std::min(2 * thread_packs, kMostFoldPacks));
  return {team, chunks > 1 ? team : std::max(team, kMaxFoldThreads / 2),
          static_cast<int>(round_up<int64_t>(ceil_div(packs, chunks), team)), chunks};
}

// Longer rows leave room in shared memory for too few threads.
inline constexpr int kLongestShortFold = 384, kLongestShortFoldBytes = 1024;
// Rows of whole packs meet in shared memory's banks, so from this width on they gain nothing.
inline constexpr int kShortestWholeFold = 32;
// Small blocks wait least for their rows, but one with very few bytes is slow to start.
inline constexpr int kLeastShortFoldBlockBytes = 4096;

struct ShortFoldPlan {
  int threads;  // And rows, in a block.
  int shared_bytes;
};

inline std::optional<ShortFoldPlan> plan_short_fold(int64_t width, int value_bytes,
                                                    const DeviceLimits& limits) {
  const int64_t row_bytes = width * value_bytes;
  const bool gains = width % kPackSize != 0 || width < kShortestWholeFold;
  if (!gains || width > kLongestShortFold || row_bytes > kLongestShortFoldBytes) return {};
  const int wanted = ceil_div<int>(kLeastShortFoldBlockBytes, row_bytes);
  const int threads = std::min(round_up(wanted, limits.warp_size), kMaxFoldThreads / 2);
  // The last row's last pack reaches beyond it.
  return {{threads, static_cast<int>(threads * row_bytes + kPackSize * value_bytes)}};
}

}  // namespace jaxnorm::gpu
