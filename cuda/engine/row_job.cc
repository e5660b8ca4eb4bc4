#include "cuda/engine/row_job.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace jaxnorm::gpu {
namespace {

RowWork work_of(const RowJob& job, const RowForms& forms) {
  return {.width = job.layout.width,
          .forms = forms,
          .stream_bytes = value_bytes(job.streams),
          .sum_bytes = job.has_sums() ? size_of(job.arithmetic) : 0,
          .reduces = job.summaries > 0,
          .is_one_group = job.layout.groups == 1};
}

Streams lay_out_streams(const RowJob& job, const RowTiling& tiling, int warp_size,
                        bool keeps_phase) {
  Streams streams{};
  for (size_t s = 0; s < job.streams.size(); ++s) {
    streams.buffer[s] = job.streams[s];
    streams.slot_offset[s] = streams.stage_bytes;
    if (!job.streams[s]) continue;
    streams.stage_bytes += warp_size * tiling.packs * kPackSize * size_of(job.streams[s].dtype);
  }
  streams.queue_bytes = tiling.stages * streams.stage_bytes;
  streams.elements = job.layout.rows() * job.layout.width;
  streams.vectorized = keeps_phase && job.is_aligned();
  const int reach = ((tiling.packs - 1) * kRunLanes + 1) * kPackSize;
  if (!streams.vectorized) {
    streams.last_safe_offset = -1;
  } else if (streams.elements % kPackSize == 0) {
    streams.last_safe_offset = streams.elements;  // No pack hangs over the end.
  } else {
    streams.last_safe_offset = streams.elements - reach;
  }
  return streams;
}

void assign_rows(WalkPlan& plan, const RowSchedule& schedule) {
  const int64_t walkers = schedule.walkers();
  if (plan.layout.steps / walkers >= std::numeric_limits<int32_t>::max() - 1) {
    throw std::invalid_argument("the workspace is too small");
  }
  plan.walkers = walkers;
  plan.sharers = schedule.sharers;
  plan.team_shift = std::bit_width<uint32_t>(plan.tiling.team - 1);
  plan.short_walk = plan.layout.steps / walkers;
  plan.long_walks = plan.layout.steps % walkers;
  plan.row_step = walkers * plan.layout.step_stride;
  plan.element_step = plan.row_step * plan.layout.width;
  plan.lookahead = (plan.tiling.stages - 1) * plan.element_step;
}

Bursts plan_bursts(const WalkPlan& plan, const RowSchedule& schedule) {
  const uint32_t elements = schedule.burst;
  Bursts bursts{};
  if (!plan.streams.vectorized || elements == 0 || elements > plan.streams.elements) return bursts;
  bursts.teams_ahead = schedule.teams_ahead;
  bursts.last_offset = plan.streams.elements - elements;
  for (const Buffer& buffer : plan.streams.buffer) {
    const int size = size_of(buffer.dtype);
    if (buffer) bursts.of[bursts.count++] = {buffer.as<char>(), size, elements * size};
  }
  return bursts;
}

const void* kernel_for(const RowKernels& kernels, const RowTiling& tiling) {
  if (tiling.is_narrow()) return kernels.narrow[tiling.packs];
  const void* one_tile = tiling.tiles == 1 ? kernels.one_tile[tiling.packs] : nullptr;
  return one_tile ? one_tile : kernels.tiled;
}

}  // namespace

RowTiling tiling_of(const RowJob& job, const RowForms& forms) {
  return plan_tiling(work_of(job, forms), job.tuning, current_limits());
}

void run_row_job(const RowJob& job, const RowKernels& kernels, WalkPlan& plan, const void* argument,
                 Workspace workspace, Stream stream) {
  const DeviceLimits limits = current_limits();
  const RowLayout& layout = job.layout;
  const RowWork work = work_of(job, kernels.forms);
  const RowTiling tiling = plan_tiling(work, job.tuning, limits);
  const void* kernel = kernel_for(kernels, tiling);
  LaunchShape shape{.threads = tiling.block_threads,
                    .shared_bytes = tiling.shared_bytes,
                    .cluster_blocks = tiling.join == Join::kCluster ? tiling.tiles : 1};
  plan = {};
  plan.layout = layout;
  plan.tiling = tiling;
  plan.last_read = job.last_read;
  const auto schedule_for = [&](const RowTuning& tuning, int64_t max_parts) {
    const RowSchedule schedule =
        plan_schedule(layout, tiling, tuning, resident_blocks(kernel, shape), max_parts,
                      read_ahead_bytes(limits) / work.stream_bytes);
    shape.blocks = schedule.blocks;
    plan.streams = lay_out_streams(job, tiling, limits.warp_size, schedule.keeps_phase);
    plan.has_runs = plan.streams.vectorized && work.is_one_group;
    assign_rows(plan, schedule);
    return schedule;
  };

  if (tiling.join == Join::kWorkspace) {
    plan.summaries = SummaryTable::in(workspace, layout.rows(), tiling.tiles, job.arithmetic);
    schedule_for(kReadOnlyTuning, layout.steps);
    for (; plan.known_summaries < job.summaries; ++plan.known_summaries) {
      launch(kernel, shape, argument, stream);
      const MergeArguments merge{plan.summaries, plan.known_summaries};
      launch(kernels.merge[merge.index], {.blocks = layout.rows(), .threads = limits.warp_size},
             &merge, stream);
    }
  }
  const RowSchedule schedule =
      schedule_for(job.tuning, parts_that_fit(layout, job.sums, workspace));
  if (!job.last_read) plan.bursts = plan_bursts(plan, schedule);
  const PartialSums sums = place_sums(layout.groups, layout.width, job.sums, schedule.parts,
                                      workspace, plan.partial_sums);
  launch(kernel, shape, argument, stream);
  if (sums.count > 0) sum_parts(sums, stream);
}

}  // namespace jaxnorm::gpu
