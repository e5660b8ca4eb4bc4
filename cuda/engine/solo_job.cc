#include "cuda/engine/solo_job.h"

#include <limits>

namespace jaxnorm::gpu {
namespace {

constexpr int kVectorBytes = 16;

void lay_out_memory(SoloPlan& plan, const RowJob& job, int warp_size) {
  const auto turn_vectors = [&](std::span<const Buffer> arrays) -> int {
    return warp_size * plan.width * value_bytes(arrays) / kVectorBytes;
  };
  for (size_t s = 0; s < job.streams.size(); ++s) {
    plan.streams[s] = job.streams[s];
    plan.stream_offset[s] = plan.outbox_offset;
    plan.outbox_offset += plan.turns * turn_vectors(job.streams.subspan(s, 1));
  }
  plan.warp_vectors = plan.outbox_offset + turn_vectors(job.results);
}

}  // namespace

bool run_solo_job(const RowJob& job, const SoloKernels& kernels, SoloPlan& plan,
                  const void* argument, Workspace workspace, Stream stream) {
  const RowLayout& layout = job.layout;
  const int64_t packs = ceil_div<int64_t>(layout.width, kPackSize);
  if (packs > kMaxPacks || !kernels[packs] || !overridden_flag(Override::direct, true))
    return false;
  if (layout.groups > 1 && (job.has_sums() || layout.rows() > std::numeric_limits<int32_t>::max()))
    return false;

  const DeviceLimits limits = current_limits();
  plan = {};
  if (layout.groups > 1) plan.groups = RowGroups(layout);
  plan.last_read = job.last_read;
  plan.rows = layout.rows();
  plan.width = layout.width;
  plan.count = Count<float>(plan.width);
  plan.turns = solo_turns(layout, value_bytes(job.streams), limits);
  lay_out_memory(plan, job, limits.warp_size);

  const int warps_in_block = kSoloBlockThreads / limits.warp_size;
  LaunchShape shape{.threads = kSoloBlockThreads,
                    .shared_bytes = warps_in_block * plan.warp_vectors * kVectorBytes};
  plan.warps = ceil_div<int64_t>(plan.rows, plan.turns * limits.warp_size);
  if (job.has_sums()) {
    plan.warps = solo_summing_warps(plan.warps, plan.turns,
                                    resident_blocks(kernels[packs], shape) * warps_in_block,
                                    parts_that_fit(layout, job.sums, workspace));
  }
  plan.row_jump = ((plan.warps - 1) * plan.turns + 1) * limits.warp_size;
  shape.blocks = ceil_div<int64_t>(plan.warps, warps_in_block);
  const PartialSums sums =
      place_sums(1, layout.width, job.sums, plan.warps, workspace, plan.partial_sums);
  launch(kernels[packs], shape, argument, stream);
  if (sums.count > 0) sum_parts(sums, stream);
  return true;
}

}  // namespace jaxnorm::gpu
