// Launch plans for folds: reductions of rows that write nothing of x's shape.
#pragma once

#include <algorithm>
#include <bit>

#include "common/row_workspace.h"
#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

inline constexpr int kFoldThreads = 128;
// A thread takes about this many packs, which pays for merging its summary with the team's,
inline constexpr int kFoldPacks = 16;
// and at most this many, so that few long rows still fill the device.
inline constexpr int kMostFoldPacks = 32;

// It depends on the width alone, and so does the order of every sum.
struct FoldPlan {
  int team;  // A power of two.
  int chunk_packs;
  int64_t chunks;  // In a row. Several are merged by a second launch.
};

inline FoldPlan plan_fold(int64_t width) {
  const int64_t packs =
      ceil_div<int64_t>(width + (width % kPackSize ? kPackSize - 1 : 0), kPackSize);
  const int team = std::clamp<uint64_t>(std::bit_ceil<uint64_t>(packs / kFoldPacks),
                                        packs > kMinTeam ? kMinTeam : 1, kFoldThreads);
  const int64_t chunks = ceil_div<int64_t>(packs, team * kMostFoldPacks);
  return {team, static_cast<int>(round_up<int64_t>(ceil_div(packs, chunks), team)), chunks};
}

}  // namespace jaxnorm::gpu
