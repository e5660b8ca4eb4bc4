#include "cuda/tuning/direct_plan.h"

#include <limits>

namespace jaxnorm::gpu {
namespace {

constexpr int kNarrowTile = kMinTeam * kFewestDirectPacks * kPackSize;
// A cluster's blocks wait for each other, so several should share a multiprocessor.
constexpr int kLeastTileThreads = 128, kMostTileThreads = 256;
// Teams that fit such a block, with the most packs for each thread, keep enough reads on their way
// without bursts.
constexpr int kSmallBlockThreads = 64;

// With the fewest idle lanes.
std::optional<DirectTiling> in_cluster(int64_t width, const DeviceLimits& limits) {
  const int64_t threads = ceil_div<int64_t>(width, kMaxPacks * kPackSize);
  const int least = overridden(Override::block_threads, kLeastTileThreads);
  const int most = overridden(Override::block_threads, kMostTileThreads);
  std::optional<DirectTiling> best;
  for (int team = round_up(least, limits.warp_size);
       team <= kMaxBlockThreads && (team <= most || !best); team += limits.warp_size) {
    const int64_t tiles = ceil_div<int64_t>(threads, team);
    if (tiles > 1 && tiles <= limits.cluster_blocks &&
        (!best || tiles * team <= best->tiles * best->team)) {
      best = {DirectForm::kCluster, kMaxPacks, team, static_cast<int>(tiles), team};
    }
  }
  return best;
}

}  // namespace

std::optional<DirectTiling> plan_direct(const RowLayout& layout, const RowTiling& walked,
                                        bool has_cluster_form, const DeviceLimits& limits) {
  const bool fits = layout.width % kPackSize == 0 &&
                    layout.rows() <= std::numeric_limits<int32_t>::max() / kMaxClusterBlocks;
  if (!fits || !overridden_flag(Override::direct, true)) return {};
  if (walked.tiles > 1) return has_cluster_form ? in_cluster(layout.width, limits) : std::nullopt;
  if (layout.width > kNarrowTile / 2 && layout.width <= kNarrowTile) {
    return {{DirectForm::kNarrow, kFewestDirectPacks, kMinTeam, 1, walked.block_threads}};
  }
  if (walked.packs < kFewestDirectPacks || layout.groups > 1) return {};
  DirectTiling tiling{DirectForm::kLikeWalk, walked.packs, walked.team, 1, walked.block_threads};
  if (tiling.packs == kMaxPacks && tiling.team <= kSmallBlockThreads) {
    if (!overridden(Override::block_threads, 0)) tiling.block_threads = kSmallBlockThreads;
    tiling.allows_bursts = false;
  }
  return tiling;
}

bool is_brief(const RowLayout& layout, const DirectTiling& tiling, const DeviceLimits& limits) {
  const int64_t two_waves = 2 * limits.multiprocessors * kMaxBlockThreads;
  return overridden(Override::direct, 0) == 0 && layout.rows() * tiling.team <= two_waves;
}

}  // namespace jaxnorm::gpu
