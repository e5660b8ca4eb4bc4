#include "cpu/engine/row_job.h"

#include <algorithm>

#include "cpu/engine/sum_parts.h"

namespace jaxnorm::cpu {
namespace {

// Enough tasks to keep a large machine busy.
constexpr int64_t kWantedTasks = 64;
// A part of a column sum covers enough rows to pay for storing it, and few enough for float32.
constexpr int64_t kShortestSum = 32;
constexpr int64_t kLongestSum = 256;
// With fewer walks than this, and rows this long, threads share rows and read them twice.
constexpr int64_t kFewWalks = 16;
constexpr int64_t kManyTiles = 32;

static_assert(kTileWidth >= kMaxSummaries * narrowest_tile(1),
              "a tile has a place for each summary");

int64_t prefetch_distance(const RowJob& job, const WalkPlan& plan) {
  // Far enough ahead to cover memory's latency, also when rows are short.
  constexpr int64_t kLeastDistance = 1024;
  const RowLayout& layout = plan.layout;
  // A short walk over rows that lie apart is followed by one over their neighbours.
  if (layout.step_stride > 1 && plan.part_steps * layout.width <= kTaskElements / 2)
    return layout.width;
  // The next row would only crowd this one out of the caches.
  if (job.summary_fetches && plan.tiles > 1) return kTileWidth;
  // A row too long for the caches would be gone again by its turn.
  if (plan.tiles > 64) return kLeastDistance;
  return std::max(layout.step_stride * layout.width, kLeastDistance);
}

WalkPlan plan_walks(const RowJob& job, Workspace& workspace) {
  const RowLayout& layout = job.layout;
  WalkPlan plan{};
  plan.layout = layout;
  plan.tiles = ceil_div<int64_t>(layout.width, kTileWidth);
  plan.non_temporal = layout.rows() * layout.width * size_of(job.arithmetic) >= kNonTemporalBytes;
  std::ranges::copy(job.inputs, plan.inputs);

  int64_t steps = ceil_div(kTaskElements, layout.width);
  if (std::ranges::any_of(job.sums, &Buffer::data)) {
    steps = std::clamp(std::max(steps, layout.rows() / kWantedTasks), kShortestSum, kLongestSum);
  }
  const int64_t parts = ceil_div(layout.steps, steps);
  plan.shares_rows = layout.groups * parts < kFewWalks && plan.tiles >= kManyTiles;
  if (plan.shares_rows && job.summaries > 0) {
    plan.summaries =
        SummaryArray::in(workspace, layout.rows() * plan.tiles * kMaxSummaries, job.arithmetic);
  }
  plan.part_steps =
      ceil_div(layout.steps, std::min(parts, parts_that_fit(layout, job.sums, workspace)));
  plan.parts = ceil_div(layout.steps, plan.part_steps);
  plan.ahead = prefetch_distance(job, plan);
  return plan;
}

void run_round(const WalkPlan& plan, RunTask run_task, const void* problem,
               const Threads& threads) {
  const int64_t walks = plan.layout.groups * plan.parts;
  const int64_t task_walks = ceil_div(kTaskElements, plan.part_steps * plan.layout.width);
  const int64_t task_tiles = plan.shares_rows
                                 ? std::max(kTaskElements / kTileWidth, plan.tiles / kWantedTasks)
                                 : plan.tiles;
  const int64_t tasks_in_row = ceil_div(plan.tiles, task_tiles);
  threads.for_each(ceil_div(walks, task_walks) * tasks_in_row, [&](int64_t task) {
    const int64_t walk = task / tasks_in_row * task_walks, tile = task % tasks_in_row * task_tiles;
    run_task(
        problem, plan,
        {walk, std::min(walk + task_walks, walks), tile, std::min(tile + task_tiles, plan.tiles)});
  });
}

}  // namespace

// Not on the stack, which is only half as large on macOS.
void* thread_row_memory() {
  alignas(64) static thread_local char memory[kRowMemoryBytes];
  return memory;
}

void run_row_job(const RowJob& job, RunTask run_task, const void* problem, Workspace workspace,
                 const Threads& threads) {
  const RowSplit& split = job.layout.split;
  split.check(job.summaries);
  WalkPlan plan = plan_walks(job, workspace);
  plan.known_summaries = split.known();
  const int needed = split.wanted ? split.known() + 1 : job.summaries;
  for (; plan.shares_rows && plan.known_summaries < needed; ++plan.known_summaries) {
    run_round(plan, run_task, problem, threads);
  }
  if (split.wanted) return run_round(plan, run_task, problem, threads);
  const PartialSums sums = place_sums(job.layout.groups, job.layout.width, job.sums, plan.parts,
                                      workspace, plan.partial_sums);
  run_round(plan, run_task, problem, threads);
  sum_parts(sums, threads);
}

}  // namespace jaxnorm::cpu
