// Solo row kernels, on the host: whether a job suits them, and their launch.
#pragma once

#include <array>

#include "common/moments.h"
#include "cuda/engine/row_groups.h"
#include "cuda/engine/row_job.h"
#include "cuda/tuning/solo_plan.h"

namespace jaxnorm::gpu {

// What the host tells a solo kernel.
struct SoloPlan {
  RowGroups groups;
  Buffer streams[kSureStreams];
  Parameter last_read;
  int64_t rows;
  int width;
  Count<float> count{1};
  int turns;         // In a chunk.
  int64_t warps;     // They take the chunks in turn.
  int64_t row_jump;  // From a chunk's last turn to the first of the warp's next.
  // In a warp's shared memory, in vectors: each stream's chunk, a turn's results, and the end.
  int stream_offset[kSureStreams];
  int outbox_offset;
  int warp_vectors;
  void* partial_sums[kMaxSums];  // Null where this launch stores none.
};

// By packs. Null where an operation has none.
using SoloKernels = std::array<const void*, kMaxPacks + 1>;

// `plan` is the part of the kernels' `argument` that is filled in here. False if the job needs
// teams, and nothing was launched.
bool run_solo_job(const RowJob& job, const SoloKernels& kernels, SoloPlan& plan,
                  const void* argument, Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
