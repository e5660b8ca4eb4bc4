#include "cuda/tuning/row_plan.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "common/row_workspace.h"

namespace jaxnorm::gpu {
namespace {

constexpr int kWavesOfSingleRows = 2;
// Blocks ask for later blocks' rows in a grid of at least this many waves, whose walks are at most
// this long.
constexpr int kWavesToReadAhead = 3, kWalkToReadAhead = 4;

struct {
  std::atomic<int> packs, block_threads, stages, walk, bursts;
} forced;

int forced_or(const std::atomic<int>& choice, int tuned) {
  const int value = choice.load(std::memory_order_relaxed);
  return value > 0 ? value : tuned;
}

// Packs start at multiples of 8 in the whole array, so a row may begin up to 7 elements into one.
int64_t packs_in_row(int64_t width) {
  const int64_t largest_lead = kPackSize - std::gcd<int64_t>(width, kPackSize);
  return ceil_div<int64_t>(width + largest_lead, kPackSize);
}

// Ragged rows use their idle places to start at a cache line: a store to half a sector costs as
// much as one to the whole. Other rows start at their first column, which fixes the order of their
// sums.
int alignment_for(int64_t width, const RowTiling& tiling) {
  if (width % kPackSize == 0) return kPackSize;
  const int64_t idle = int64_t{tiling.tiles} * tiling.tile_width() - width;
  int alignment = kPackSize * kRunLanes;
  while (alignment > kPackSize && alignment > idle) alignment /= 2;
  return alignment;
}

int64_t team_for(int64_t row_packs, int packs, int warp_size) {
  const int64_t threads =
      std::max<int64_t>(ceil_div<int64_t>(row_packs, packs), packs == 1 ? kMinTeam : kRunLanes);
  return threads <= warp_size ? std::bit_ceil<uint64_t>(threads)
                              : round_up<int64_t>(threads, warp_size);
}

// The least shared memory that a thread needs: the shortest queue, whose place the column sums take
// at the end.
int thread_bytes(const RowWork& work, int packs) {
  return packs * kPackSize * std::max(kMinStages * work.stream_bytes, work.sum_bytes);
}

int largest_team(const RowWork& work, int packs, int shared_bytes, int warp_size) {
  const int fitting = shared_bytes / thread_bytes(work, packs);
  // With nothing to pool, several small blocks hide each other's start better than a large one.
  return std::min(kMaxBlockThreads / (work.reduces ? 1 : 2), fitting / warp_size * warp_size);
}

int longest_walk(const RowLayout& layout, const RowTiling& tiling, const RowTuning& tuning) {
  const bool alone = tiling.block_threads > kMaxBlockThreads / 2;
  if (tiling.join == Join::kCluster) return tuning.cluster_walk;
  if (layout.width % kPackSize != 0) return tuning.ragged_walk;
  const bool uneven = alone || layout.groups > 1 ||
                      8 * layout.width < 7 * int64_t{tiling.tiles} * tiling.tile_width();
  return uneven ? tuning.uneven_walk : tuning.plain_walk;
}

}  // namespace

void force_plan(int packs, int block_threads, int stages, int walk, int bursts) {
  forced.packs = packs;
  forced.block_threads = std::clamp(block_threads, 0, kMaxBlockThreads);
  forced.stages = stages;
  forced.walk = walk;
  forced.bursts = bursts;
}

RowTiling plan_tiling(const RowWork& work, const RowTuning& tuning, const DeviceLimits& limits) {
  const int warp = limits.warp_size;
  const int shared_bytes = limits.shared_bytes_per_block - kStaticSharedBytes;
  const int64_t row_packs = packs_in_row(work.width);
  const bool is_ragged = work.width % kPackSize != 0;

  // One tile if a team can hold the row, with the fewest idle places.
  RowTiling tiling{};
  tiling.tiles = 1;
  double least_cost = std::numeric_limits<double>::infinity();
  for (int packs = work.max_packs; packs >= 1; --packs) {
    const int64_t team = team_for(row_packs, packs, warp);
    if (team > largest_team(work, packs, shared_bytes, warp)) continue;
    // Latency bounds ragged rows, so the threads that a multiprocessor has no room for count too.
    const double places = is_ragged ? double{kMaxBlockThreads} / (kMaxBlockThreads / team) : team;
    const double cost = packs == forced.packs ? 0 : places * tuning.cost_of_packs[packs - 1];
    if (cost < least_cost) {
      least_cost = cost;
      tiling.packs = packs;
      tiling.team = team;
    }
  }

  if (tiling.packs == 0) {
    tiling.packs = work.tiled_packs;
    const int64_t threads = ceil_div<int64_t>(row_packs, tiling.packs);
    const int largest = largest_team(work, tiling.packs, shared_bytes, warp);
    if (largest * tiling.packs * kPackSize < (work.reduces ? kNarrowestTile : 1)) {
      throw std::runtime_error("the device has too little shared memory");
    }
    const int64_t fewest = ceil_div<int64_t>(threads, largest);
    const int64_t wanted =
        ceil_div<int64_t>(threads, forced_or(forced.block_threads, tuning.tile_threads));
    const int64_t tiles = std::max(fewest, std::min<int64_t>(wanted, limits.cluster_blocks));
    if (tiles > std::numeric_limits<int32_t>::max()) throw std::invalid_argument("x is too wide");
    tiling.team = round_up<int64_t>(ceil_div(threads, tiles), warp);
    tiling.tiles = ceil_div<int64_t>(threads, tiling.team);
    if (work.reduces)
      tiling.join = tiling.tiles <= limits.cluster_blocks ? Join::kCluster : Join::kWorkspace;
  }

  tiling.alignment = alignment_for(work.width, tiling);
  tiling.block_threads = tiling.team > warp
                             ? tiling.team
                             : std::bit_floor<uint32_t>(std::max(
                                   warp, forced_or(forced.block_threads, tuning.block_threads)));
  const int stage_bytes = tiling.packs * kPackSize * work.stream_bytes;
  const bool has_idle_lanes =
      tiling.team > warp && 8 * work.width < 7 * int64_t{tiling.tiles} * tiling.tile_width();
  const bool is_latency_bound = is_ragged || has_idle_lanes || tiling.join == Join::kCluster;
  tiling.bursts = forced_or(forced.bursts, tuning.bursts && !is_latency_bound ? 2 : 1) == 2;
  const bool deep =
      tiling.join != Join::kCluster && (!tiling.bursts || stage_bytes < tuning.prefetch_bytes);
  const int wanted_stages = forced_or(forced.stages, deep ? tuning.most_stages : kMinStages);
  const int fitting_stages = shared_bytes / kMaxBlockThreads / stage_bytes;
  tiling.stages = std::clamp(std::min(wanted_stages, fitting_stages), kMinStages, kMaxStages);
  tiling.shared_bytes = tiling.block_threads *
                        std::max(tiling.stages * stage_bytes, thread_bytes(work, tiling.packs));
  return tiling;
}

bool takes_single_rows(const RowLayout& layout, const RowTiling& tiling,
                       const DeviceLimits& limits) {
  const bool fits = layout.groups == 1 && tiling.tiles == 1 && tiling.team >= limits.warp_size &&
                    layout.width % kPackSize == 0;
  const int64_t threads = int64_t{limits.multiprocessors} * kMaxBlockThreads * kWavesOfSingleRows;
  return fits && layout.rows() * tiling.team <= threads && forced.walk <= 1;
}

RowSchedule plan_schedule(const RowLayout& layout, const RowTiling& tiling, const RowTuning& tuning,
                          int resident_blocks, int64_t max_parts, int64_t elements_ahead) {
  const int teams = tiling.teams_in_block();
  const int64_t resident_walkers = std::max(1, resident_blocks / tiling.tiles) * int64_t{teams};

  // Whole waves of blocks, as few as keep the walks short enough.
  const int walk = forced_or(forced.walk, longest_walk(layout, tiling, tuning));
  const int64_t waves = ceil_div(layout.rows(), resident_walkers * walk);
  int64_t walkers = std::clamp<int64_t>(waves * resident_walkers / layout.groups, 1, layout.steps);

  RowSchedule schedule{};
  schedule.sharers = std::min<int64_t>(teams, std::bit_floor<uint64_t>(walkers));
  schedule.parts = walkers == layout.steps ? ceil_div<int64_t>(walkers, schedule.sharers)
                                           : walkers / schedule.sharers;
  schedule.parts = std::min(schedule.parts, max_parts);

  // Rows a period apart start equally far from a multiple of the alignment. A walker that strides
  // by whole periods keeps its columns and its whole-vector accesses at any width.
  const auto period_of = [&](int alignment) -> int {
    return alignment / std::gcd<int64_t>(layout.step_stride * layout.width, alignment);
  };
  if (schedule.walkers() < layout.steps) {
    int period = period_of(tiling.alignment);
    // Rounding down to a longer period than the packs need may idle at most 3% of the walkers.
    while (period > period_of(kPackSize) && 32 * (schedule.walkers() % period) > schedule.walkers())
      period /= 2;
    const int multiple = period / std::gcd(period, schedule.sharers);
    const int64_t rounded = std::max<int64_t>(multiple, schedule.parts / multiple * multiple);
    if (rounded <= max_parts) schedule.parts = rounded;
  }
  schedule.keeps_phase =
      schedule.walkers() >= layout.steps || schedule.walkers() % period_of(kPackSize) == 0;

  // A block's teams are neighbouring walkers of one group, or else neighbouring groups.
  const bool adjacent = teams == 1 || (schedule.walkers() > 1) == (layout.step_stride == 1);
  const int64_t burst = tiling.tiles > 1 ? tiling.tile_width() : teams * layout.width;
  schedule.burst = tiling.bursts && adjacent ? round_up<int64_t>(burst, kPackSize) : 0;

  const int64_t all_walkers = layout.groups * schedule.walkers();
  if (all_walkers > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the parameters differ between too many rows");
  }
  schedule.blocks = ceil_div<int64_t>(all_walkers, teams) * tiling.tiles;
  if (waves >= kWavesToReadAhead && walk <= kWalkToReadAhead) {
    const int64_t of_block = teams * layout.width * ceil_div(layout.steps, schedule.walkers());
    schedule.teams_ahead = elements_ahead / of_block * teams;
  }
  return schedule;
}

}  // namespace jaxnorm::gpu
