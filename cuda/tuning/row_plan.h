// Launch plans for the row engine. Plain host code: it runs, and is tested, without a GPU.
#pragma once

#include <cstdint>

#include "common/row_layout.h"
#include "cuda/tuning/limits.h"
#include "cuda/tuning/row_tuning.h"

namespace jaxnorm::gpu {

// Which kernels an operation has.
struct RowForms {
  int max_packs;    // The largest for rows of one tile,
  int tiled_packs;  // and the only one for rows of several.
  bool has_narrow;
};

// What an operation asks of the engine.
struct RowWork {
  int64_t width;
  RowForms forms;
  int stream_bytes;  // Read for each element of x.
  int sum_bytes;     // The size of a column sum's values, or 0 if none is wanted.
  bool reduces;      // Whether a row has summaries at all.
  bool is_one_group;
};

// Who holds which columns. It fixes the order of every sum over a row, and so must not depend on
// the number of rows.
struct RowTiling {
  int packs;      // For each thread.
  int team;       // Threads that hold a tile: a power of two up to a warp, or a whole block.
  int tiles;      // In a row.
  int alignment;  // A row's first pack starts at a multiple of this in the whole array.
  Join join;
  int block_threads;
  int stages;         // Rows in shared memory: the current one and those on their way.
  int outbox_offset;  // In shared memory, after the queues. Only narrow teams have one.
  int shared_bytes;
  bool bursts;  // Whether blocks should ask for their rows in one request (walk_plan.h).

  JAXNORM_INLINE int tile_width() const { return team * packs * kPackSize; }
  int teams_in_block() const { return block_threads / team; }
  bool is_alone() const { return block_threads > kMaxBlockThreads / 2; }  // On a multiprocessor.
  bool is_narrow() const { return team < kRunLanes && packs > 1; }
  // Latency bounds ragged rows, unless a narrow team's many packs hide it.
  bool is_slowly_ragged(int64_t width) const {
    return width % kPackSize != 0 && !(is_narrow() && packs == kMaxPacks);
  }
};

// Who takes which rows. A group has `walkers` teams for each tile, and they take its rows in turn.
struct RowSchedule {
  int64_t parts;  // Column sums are stored in this many pieces,
  int sharers;    // each by this many neighbouring teams of one block.
  int64_t blocks;
  int burst;         // The elements that a block reads in one step, if they are neighbours; else 0.
  int teams_ahead;   // For whom a block's bursts are, or 0 for itself.
  bool keeps_phase;  // Whether a walker's rows all start equally far from a pack's boundary.

  JAXNORM_INLINE int64_t walkers() const { return parts * sharers; }
};

RowTiling plan_tiling(const RowWork& work, const RowTuning& tuning, const DeviceLimits& limits);

// `resident_blocks` fit the device at once, and the workspace has room for `max_parts`.
RowSchedule plan_schedule(const RowLayout& layout, const RowTiling& tiling, const RowTuning& tuning,
                          int resident_blocks, int64_t max_parts, int64_t elements_ahead);

}  // namespace jaxnorm::gpu
