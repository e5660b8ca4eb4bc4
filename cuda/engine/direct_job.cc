#include "cuda/engine/direct_job.h"

#include <algorithm>
#include <bit>

namespace jaxnorm::gpu {
namespace {

bool is_whole_row(const Parameter& parameter) {
  return !parameter || (parameter.is_aligned() && parameter.column_stride == 1);
}

bool all_have(std::span<const Parameter> parameters, Dtype dtype) {
  return std::ranges::all_of(parameters, [=](const Parameter& parameter) {
    return is_whole_row(parameter) && (!parameter || parameter.dtype == dtype);
  });
}

void describe_blocks(DirectPlan& plan, const RowJob& job, const DeviceLimits& limits) {
  const DirectTiling& tiling = plan.tiling;
  plan.groups = RowGroups(job.layout);
  plan.rows = job.layout.rows();
  plan.width = job.layout.width;
  plan.count = Count<float>(plan.width);
  plan.tile_width = tiling.tile_width();
  plan.team_shift = std::bit_width<uint32_t>(tiling.team - 1);
  plan.teams_in_block = tiling.teams_in_block();
  plan.by_tiles = Divisor(tiling.tiles);
  const bool bursts = overridden_flag(Override::bursts, job.tuning.bursts && tiling.allows_bursts);
  if (plan.last_read || !bursts) return;
  const int burst = tiling.tiles > 1 ? plan.tile_width : plan.teams_in_block * plan.width;
  plan.burst_bytes = burst * sizeof(uint16_t);
  plan.burst_lead = read_ahead_bytes(limits) / sizeof(uint16_t);
  plan.burst_end = int64_t{plan.rows} * plan.width - plan.burst_lead - burst;
}

const void* kernel_for(const DirectKernels& kernels, const DirectTiling& tiling, bool wide,
                       bool brief) {
  if (tiling.form == DirectForm::kCluster) return kernels.cluster;
  if (tiling.form == DirectForm::kNarrow) return kernels.narrow[wide];
  const void* for_few = brief ? kernels.brief[tiling.packs] : nullptr;
  return for_few ? for_few : kernels.like_walk[wide][tiling.packs];
}

}  // namespace

bool run_direct_job(const RowJob& job, const RowTiling& walked, const DirectKernels& kernels,
                    DirectPlan& plan, const void* argument, Stream stream) {
  const bool wide = !all_have(job.parameters, job.streams[0].dtype);
  const bool fits = job.suits_direct && (!wide || all_have(job.parameters, Dtype::kFloat32)) &&
                    is_whole_row(job.where) && job.is_aligned();
  const DeviceLimits limits = current_limits();
  const auto tiling =
      fits ? plan_direct(job.layout, walked, kernels.cluster, limits) : std::nullopt;
  if (!tiling) return false;
  const bool brief = is_brief(job.layout, *tiling, limits);
  const int64_t parameter_bytes = value_bytes(job.parameters) * job.layout.width;
  if (!brief && parameter_bytes > kMostDirectParameterBytes) return false;

  plan = {};
  plan.tiling = *tiling;
  plan.last_read = job.last_read;
  std::ranges::copy(job.streams, plan.streams);
  describe_blocks(plan, job, limits);
  const LaunchShape shape{
      .blocks = ceil_div<int64_t>(plan.rows, plan.teams_in_block) * tiling->tiles,
      .threads = tiling->block_threads,
      .cluster_blocks = tiling->tiles};
  launch(kernel_for(kernels, *tiling, wide, brief), shape, argument, stream);
  return true;
}

}  // namespace jaxnorm::gpu
