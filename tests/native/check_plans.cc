// Makes launch plans for cards that are not here, and checks that each could run. It prints the
// first that could not. TUNINGS lists the names of row_tuning.h's tables.
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <vector>

#include "common/row_workspace.h"
#include "cuda/tuning/direct_plan.h"
#include "cuda/tuning/fold_plan.h"
#include "cuda/tuning/row_plan.h"
#include "cuda/tuning/slab_plan.h"
#include "cuda/tuning/solo_plan.h"

namespace jaxnorm::gpu {
namespace {

const char* current_kind = "";
std::vector<int64_t> current_numbers;
int64_t plans = 0;

void begin(const char* kind, std::initializer_list<int64_t> numbers) {
  current_kind = kind;
  current_numbers = numbers;
  ++plans;
}

#define CHECK(condition) \
  if (!(condition)) throw std::logic_error(#condition)

std::vector<int64_t> widths() {
  std::vector<int64_t> all;
  for (int64_t width = 1; width < 3'000'000; width += 1 + width / 23) {
    all.insert(all.end(), {width, round_up<int64_t>(width, 8), round_up<int64_t>(width, 1024)});
  }
  return all;
}

void check_team(int team, int block_threads, const DeviceLimits& card) {
  CHECK(block_threads % card.warp_size == 0 && block_threads <= kMaxBlockThreads);
  CHECK(team == block_threads || (team <= card.warp_size && std::has_single_bit<uint32_t>(team)));
}

void check_rows(const RowWork& work, const RowTuning& tuning, const DeviceLimits& card) {
  const RowTiling tiling = plan_tiling(work, tuning, card);
  check_team(tiling.team, tiling.block_threads, card);
  CHECK(tiling.packs <= work.forms.max_packs && tiling.team >= kMinTeam);
  CHECK(work.forms.has_narrow || !tiling.is_narrow());
  CHECK(tiling.shared_bytes + kStaticSharedBytes <= card.shared_bytes_per_block);
  CHECK(int64_t{tiling.tiles} * tiling.tile_width() >= work.width);
  CHECK(tiling.tiles == 1 || tiling.team == tiling.block_threads);
  CHECK(tiling.tiles == 1 || tiling.packs == work.forms.tiled_packs);
  CHECK(tiling.join != Join::kCluster || tiling.tiles <= card.cluster_blocks);
  CHECK(tiling.join != Join::kWorkspace ||
        tiling.tiles <= ceil_div<int64_t>(work.width + 7, narrowest_tile(work.stream_bytes)));

  for (const int64_t rows : {1, 1000}) {
    RowLayout layout;
    layout.width = work.width, layout.steps = rows, layout.step_stride = 1;
    layout.groups = work.is_one_group ? 1 : 3;
    if (const auto direct = plan_direct(layout, tiling, true, card)) {
      check_team(direct->team, direct->block_threads, card);
      CHECK(direct->tiles <= card.cluster_blocks);
      CHECK(int64_t{direct->tiles} * direct->tile_width() >= work.width);
    }
    const RowSchedule schedule =
        plan_schedule(layout, tiling, tuning, card.multiprocessors, 7, 1 << 20);
    CHECK(schedule.parts >= 1 && schedule.parts <= 7);
    const int64_t teams = schedule.blocks / tiling.tiles * tiling.teams_in_block();
    CHECK(teams >= layout.groups * schedule.walkers());
  }
}

void check_solo_rows(const DeviceLimits& card) {
  for (int width = 1; width <= kMaxPacks * kPackSize; ++width) {
    for (const int bytes : {2, 4, 6, 8}) {
      for (const int64_t rows : {int64_t{1}, int64_t{100'000}, int64_t{1} << 33}) {
        begin("solo rows", {width, bytes, rows});
        const int turns = solo_turns({.width = width, .steps = rows}, bytes, card);
        const int thread_bytes = width * (turns * bytes + sizeof(float));
        CHECK(turns >= 1 && kSoloBlockThreads * thread_bytes <= card.shared_bytes_per_block);
        const int64_t chunks = ceil_div<int64_t>(rows, turns * card.warp_size);
        const int64_t warps = solo_summing_warps(chunks, turns, card.multiprocessors, rows);
        CHECK(warps <= chunks && (ceil_div(chunks, warps) - 1) * turns <= kLongestWalk);
      }
    }
  }
}

void check_row_engine(const DeviceLimits& card) {
  check_solo_rows(card);
  // The bytes that operations read for an element, and the kernels that they have.
  constexpr struct {
    int bytes;
    RowForms forms;
  } kOperations[] = {{2, {4, 4, true}},   {4, {4, 4, true}},   {4, {3, 2, true}},
                     {4, {2, 2, true}},   {6, {2, 2, true}},   {8, {2, 2, true}},
                     {2, {3, 3, false}},  {4, {3, 3, false}},  {6, {2, 2, false}},
                     {8, {2, 2, false}},  {8, {1, 1, false}},  {12, {1, 1, false}},
                     {16, {1, 1, false}}, {24, {1, 1, false}}, {32, {1, 1, false}}};
  constexpr RowTuning kTunings[] = {TUNINGS};
  for (const int64_t width : widths()) {
    for (const auto& [bytes, forms] : kOperations) {
      for (const RowTuning& tuning : kTunings) {
        for (int options = 0; options < 8; ++options) {
          const bool sums = options & 1, reduces = options & 2, is_one_group = options & 4;
          const int sum_bytes = !sums ? 0 : bytes < 8 || forms.has_narrow ? 4 : 8;
          begin("rows", {width, bytes, forms.max_packs, &tuning - kTunings, options});
          check_rows({width, forms, bytes, sum_bytes, reduces, is_one_group}, tuning, card);
        }
      }
    }
    for (const int packs : {8, kMostFoldPacks}) {
      begin("fold", {width, packs});
      const FoldPlan fold = plan_fold(width, 2, packs);
      CHECK(fold.threads % card.warp_size == 0 && fold.threads % fold.team == 0);
      CHECK(fold.chunks * fold.chunk_packs * kPackSize >= width);
    }
    for (const int bytes : {2, 4, 8}) {
      begin("short fold", {width, bytes});
      const auto fold = plan_short_fold(width, bytes, card);
      if (!fold) continue;
      CHECK(fold->threads % card.warp_size == 0 && fold->threads <= kMaxFoldThreads);
      const int64_t read = (fold->threads - 1) * width + round_up<int64_t>(width, kPackSize);
      CHECK(read * bytes <= fold->shared_bytes);
      CHECK(fold->shared_bytes <= card.shared_bytes_per_block);
    }
  }
}

void check_slabs(const SlabWork& work, const DeviceLimits& card) {
  const SlabPlan plan = plan_slabs(work, card);
  CHECK(plan.threads % card.warp_size == 0 && plan.threads <= kSlabThreads);
  CHECK(plan.lanes * plan.row_lanes <= plan.threads);
  CHECK(plan.slab_channels * plan.channel_team <= plan.threads &&
        plan.channel_team <= card.warp_size);
  CHECK(plan.shared_bytes <= card.shared_bytes_per_block);
  CHECK(plan.slabs * int64_t{plan.slab_channels} >= work.layout.channels());
  CHECK(plan.parts_in_plane * int64_t{plan.part_rows} >= plan.rows);
  CHECK(plan.join != Join::kCluster || plan.parts <= card.cluster_blocks);
  CHECK(!work.sums_rows || plan.lanes <= card.warp_size);
}

void check_column_engine(const DeviceLimits& card) {
  // Elements in a vector, and the bytes of x's type and of the arithmetic's.
  constexpr int kTypes[][3] = {{8, 2, 4}, {4, 4, 4}, {1, 2, 4}, {1, 8, 8}};
  for (const int64_t before : {1, 49, 256, 4096, 1 << 20}) {
    for (const int64_t groups : {1, 3, 32, 1000}) {
      for (const int64_t members : {1, 3, 10, 40, 2000}) {
        for (const int64_t after : {1, 7, 49, 255, 4096}) {
          const ColumnLayout layout{3, before, groups, members, after};
          for (const auto [vector, bytes, real] : kTypes) {
            if (!allows_vectors(layout, vector) || before * after > 1 << 28) continue;
            for (int options = 0; options < 3 * 3 * 2; ++options) {
              const int streams = options % 3 + 1, passes = options / 3 % 3;
              const bool by_row = options >= 9;
              if (by_row && members * after > 1) continue;
              begin("slabs", {before, groups, members, after, vector, bytes, options});
              check_slabs({layout, vector, bytes, real, streams, passes > 0, passes > 1, by_row,
                           by_row && passes > 1, 512, ceil_div<int64_t>(before * after, 256)},
                          card);
            }
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace jaxnorm::gpu

// The arguments are the fields of DeviceLimits.
int main(int, char** arguments) {
  using namespace jaxnorm::gpu;
  const auto number = [&](int index) { return std::atoi(arguments[index]); };
  const DeviceLimits card{number(1), number(2), number(3), number(4), number(5)};
  try {
    check_row_engine(card);
    check_column_engine(card);
  } catch (const std::exception& error) {
    std::printf("%s", current_kind);
    for (const long long value : current_numbers) std::printf(" %lld", value);
    std::printf(": %s\n", error.what());
    return 1;
  }
  std::printf("%lld\n", static_cast<long long>(plans));
}
