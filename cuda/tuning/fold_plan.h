// Launch plans for folds: reductions of rows that write nothing of x's shape.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "common/row_workspace.h"
#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

inline constexpr int kMaxFoldThreads = 256;

struct FoldTuning {
  int largest_team;
  int packs;  // For each thread, about: enough to pay for merging its summary with the team's.
};

// For sweeps and tests. 0 leaves a choice as tuned.
inline std::atomic<FoldTuning> forced_folds;

// It depends on the width alone, and so does the order of every sum.
struct FoldPlan {
  int team;  // A power of two.
  int threads;
  int chunk_packs;
  int64_t chunks;  // In a row. Several are merged by a second launch.
};

inline FoldPlan plan_fold(int64_t width) {
  const FoldTuning forced = forced_folds.load(std::memory_order_relaxed);
  const FoldTuning tuning{
      .largest_team = forced.largest_team ? lesser(forced.largest_team, kMaxFoldThreads) : 128,
      .packs = forced.packs ? forced.packs : 16};
  const int64_t packs =
      ceil_div<int64_t>(width + (width % kPackSize ? kPackSize - 1 : 0), kPackSize);
  const int team = std::clamp<uint64_t>(std::bit_ceil<uint64_t>(packs / tuning.packs),
                                        packs > kMinTeam ? kMinTeam : 1, tuning.largest_team);
  const int64_t chunks = ceil_div<int64_t>(packs, team * 2 * tuning.packs);
  return {team, std::max(team, 128),
          static_cast<int>(round_up<int64_t>(ceil_div(packs, chunks), team)), chunks};
}

}  // namespace jaxnorm::gpu
