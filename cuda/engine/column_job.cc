#include "cuda/engine/column_job.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "cuda/engine/sum_parts.h"

namespace jaxnorm::gpu {
namespace {

bool for_all_arrays(const ColumnJob& job, auto holds) {
  const auto absent_or_holds = [&](const Buffer& buffer) { return !buffer || holds(buffer); };
  return std::ranges::all_of(job.streams, absent_or_holds) &&
         std::ranges::all_of(job.results, absent_or_holds);
}

LaunchShape describe(SlabLaunch& slabs, const SlabPlan& plan, const ColumnJob& job,
                     const SlabWork& work) {
  slabs.plan = plan;
  int offset = 0;
  for (size_t s = 0; s < job.streams.size(); ++s) {
    slabs.streams[s] = job.streams[s];
    slabs.stream_offset[s] = offset;
    if (job.streams[s]) offset += plan.slots() * plan.threads * work.slot_bytes();
  }
  const ColumnLayout& layout = job.layout;
  slabs.channels = layout.channels();
  slabs.team_shift = std::countr_zero<uint32_t>(plan.channel_team);
  slabs.group_count = Count<float>(layout.per_channel() * layout.members);
  slabs.terms_in_row = plan.planar ? plan.run / work.vector : plan.run;
  slabs.last_run = (layout.after - 1) % plan.run + 1;
  slabs.plane_stride = layout.row_length();
  slabs.outer_stride = layout.before * layout.row_length();
  slabs.row_stride = plan.planar ? plan.run : layout.row_length();
  slabs.walk_stride = plan.row_lanes * slabs.row_stride;

  // A cluster's blocks must be neighbours. Otherwise, blocks that are neighbours in memory are.
  slabs.parts_first = plan.join == Join::kCluster || plan.planar;
  slabs.by_outer = Divisor(static_cast<uint32_t>(plan.slabs) * plan.parts);
  slabs.by_fastest = Divisor(slabs.parts_first ? plan.parts : plan.slabs);
  slabs.by_plane = Divisor(plan.parts_in_plane);
  slabs.by_lanes = Divisor(plan.lanes);
  slabs.by_row_lanes = Divisor(plan.row_lanes);
  slabs.by_run = Divisor(plan.run);
  slabs.by_members = Divisor(layout.members);
  return {.blocks = layout.outer * plan.slabs * plan.parts,
          .threads = plan.threads,
          .shared_bytes = plan.shared_bytes,
          .cluster_blocks = plan.join == Join::kCluster ? plan.parts : 1};
}

}  // namespace

int ColumnJob::vector() const {
  const Dtype dtype = streams[0].dtype;
  const bool aligned = for_all_arrays(*this, std::mem_fn(&Buffer::is_aligned));
  if (!aligned || dtype == Dtype::kFloat64) return 1;
  const bool uniform = size_of(dtype) == 2 && for_all_arrays(*this, [&](const Buffer& buffer) {
                         return buffer.dtype == dtype;
                       });
  return uniform && allows_vectors(layout, 8) ? 8 : allows_vectors(layout, 4) ? 4 : 1;
}

void run_column_job(const ColumnJob& job, const ColumnKernels& kernels, SlabLaunch& slabs,
                    const void* argument, Workspace workspace, Stream stream) {
  const ColumnLayout& layout = job.layout;
  const Dtype arithmetic = arithmetic_type(job.streams[0].dtype);
  const DeviceLimits limits = current_limits();
  const int64_t row_sums = std::ranges::count_if(job.row_sums, &Buffer::data);

  // The parts get what the sums along rows leave, with the narrowest slabs.
  Workspace rest = workspace;
  if (layout.groups > kNarrowestRowSum) {
    rest.take(row_sums * layout.outer * layout.before *
              ceil_div<int64_t>(layout.groups, kNarrowestRowSum) * size_of(arithmetic));
  }
  SlabWork work{.layout = layout,
                .vector = job.vector(),
                .element_bytes = size_of(job.streams[0].dtype),
                .real_bytes = size_of(arithmetic),
                .streams = static_cast<int>(std::ranges::count_if(job.streams, &Buffer::data)),
                .summarizes = job.summarizes,
                .rereads = job.summarizes && job.applies,
                .has_row_numbers = job.has_row_numbers,
                .sums_rows = row_sums > 0,
                .resident_threads = kernels.resident_threads,
                .max_parts = ChannelTable::parts_that_fit(layout, arithmetic, rest)};
  slabs = {};
  slabs.layout = layout;
  const SlabPlan plan = plan_slabs(work, limits);
  LaunchShape shape = describe(slabs, plan, job, work);
  void* places[kMaxSums] = {};
  const PartialSums sums =
      place_sums(layout.outer, layout.before, job.row_sums, plan.slabs, workspace, places);
  std::copy_n(places, std::size(slabs.row_sums), slabs.row_sums);

  const bool lean = kernels.lean && plan.resident && work.rereads && job.is_usual;
  if (plan.join == Join::kWorkspace) {
    slabs.summaries = ChannelTable::in(workspace, layout, plan.parts, arithmetic);
    const int64_t members = kernels.merges_groups ? layout.members : 1;
    slabs.merge_team = std::min<uint64_t>(
        std::bit_ceil<uint64_t>(ceil_div<int64_t>(members * plan.parts, 2)), kSlabThreads);
    launch(kernels.slabs, shape, argument, stream);
    const int64_t threads = slabs.summaries.channels / members * slabs.merge_team;
    launch(kernels.merge,
           {.blocks = ceil_div<int64_t>(threads, kSlabThreads), .threads = kSlabThreads}, argument,
           stream);
    if (!job.applies) return;
    slabs.has_summaries = true;
    if (work.streams == 1) {  // With more, the first plan's long blocks are faster.
      work.summarizes = false;
      SlabPlan applied = plan_slabs(work, limits);
      applied.join = Join::kWorkspace;
      shape = describe(slabs, applied, job, work);
    }
  }
  const bool one_type = std::ranges::all_of(job.streams, [&](const Buffer& stream) {
    return !stream || (stream.is_aligned() && stream.dtype == job.streams[0].dtype);
  });
  slabs.backwards = slabs.has_summaries && !slabs.plan.resident;
  if (slabs.plan.resident && one_type) slabs.read_ahead = plan_read_ahead(work, slabs.plan, limits);
  launch(lean ? kernels.lean : kernels.slabs, shape, argument, stream);
  if (sums.count > 0) sum_parts(sums, stream);
}

}  // namespace jaxnorm::gpu
