// The column engine, on the host: plans an operation and launches its kernels.
#pragma once

#include <span>

#include "common/moments.h"
#include "cuda/core/device.h"
#include "cuda/core/divisor.h"
#include "cuda/tuning/slab_plan.h"

namespace jaxnorm::gpu {

inline constexpr int kMaxSlabStreams = 3;

// What one call moves. Absent buffers keep their places.
struct ColumnJob {
  const ColumnLayout& layout;
  std::span<const Buffer> streams;  // Inputs of x's shape, as `row.read` numbers them. x is first.
  std::span<const Buffer> results;  // Outputs of x's shape.
  bool summarizes;
  bool applies;          // Whether anything is done with the summaries, besides storing them.
  bool is_usual = true;  // Whether the lean kernel has its options.
  bool has_row_numbers = false;  // Whether it calls `slab.bring_near`.
  std::span<const Buffer> row_sums = {};

  // How many elements a thread can move at once: 8 if all arrays have one 16-bit type, else 4 or 1.
  int vector() const;
};

// What the host tells a column kernel. A block is short-lived, so all that can be is worked out
// here.
struct SlabLaunch {
  ColumnLayout layout;
  SlabPlan plan;
  bool has_summaries;  // Under Join::kWorkspace: whether an earlier launch has merged them.
  bool backwards;      // A second reading starts with what the first left in L2.
  ChannelTable summaries;
  int merge_team;
  Buffer streams[kMaxSlabStreams];
  int stream_offset[kMaxSlabStreams];  // In shared memory.
  ReadAhead read_ahead;
  void* row_sums[2];  // (outer, slabs, before)

  bool parts_first;  // Whether neighbouring blocks are the parts of one slab.
  Divisor by_outer, by_fastest, by_plane, by_lanes, by_row_lanes, by_run, by_members;
  int channels;
  int team_shift;
  Count<float> group_count{1};
  int terms_in_row;  // That a channel adds up.
  int last_run;      // The columns in a plane's last row.
  // In elements.
  int64_t outer_stride;
  int64_t plane_stride;
  int64_t row_stride;
  int64_t walk_stride;  // From one of a thread's rows to the next.
};

// An operation's compiled kernels.
struct ColumnKernels {
  const void* slabs;
  const void* lean;  // May be null.
  const void* merge;
  bool merges_groups;    // Whether `merge` takes whole groups, or each channel apart.
  int resident_threads;  // Of `slabs`, on one multiprocessor.
};

// `launch` is the part of the kernels' `argument` that is filled in here.
void run_column_job(const ColumnJob& job, const ColumnKernels& kernels, SlabLaunch& launch,
                    const void* argument, Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
