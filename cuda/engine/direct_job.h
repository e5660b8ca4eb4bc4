// Direct row kernels, on the host: whether a job suits them, and their launch.
#pragma once

#include "common/moments.h"
#include "cuda/core/divisor.h"
#include "cuda/engine/row_groups.h"
#include "cuda/engine/row_job.h"
#include "cuda/tuning/direct_plan.h"

namespace jaxnorm::gpu {

// What the host tells a direct kernel.
struct DirectPlan {
  RowGroups groups;
  DirectTiling tiling;
  Buffer streams[kSureStreams];
  Parameter last_read;
  uint32_t rows;
  uint32_t width;
  Count<float> count{1};
  int tile_width;
  int team_shift;
  int teams_in_block;
  Divisor by_tiles;
  // Blocks that start below `burst_end` ask L2 for what a later block will read.
  int64_t burst_end;
  int burst_lead;
  int burst_bytes;
};

// Null where an operation has none.
struct DirectKernels {
  // The first index is whether the parameters are float32, and the last the packs.
  const void* like_walk[2][kMaxPacks + 1];
  const void* brief[kMaxPacks + 1];
  const void* narrow[2];
  const void* cluster;
};

// `plan` is the part of the kernels' `argument` that is filled in here. False if the job needs a
// walk, and nothing was launched.
bool run_direct_job(const RowJob& job, const RowTiling& walked, const DirectKernels& kernels,
                    DirectPlan& plan, const void* argument, Stream stream);

}  // namespace jaxnorm::gpu
