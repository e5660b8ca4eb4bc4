// The row engine's plans: splits an operation into tasks and runs them. Compiled once.
//
// The split depends only on shapes, so results do not depend on the number of threads.
#pragma once

#include <span>

#include "common/row_workspace.h"
#include "cpu/core/threads.h"
#include "cpu/engine/sizes.h"

namespace jaxnorm::cpu {

// What one call moves. Absent buffers keep their places.
struct RowJob {
  const RowLayout& layout;
  Dtype arithmetic;
  std::span<const Buffer> inputs;  // Inputs of x's shape.
  std::span<const Buffer> sums;    // Column sums, as `walk.sums` numbers them.
  int summaries;                   // How many times a row calls `walk.reduce`.
  bool summary_fetches = false;    // Whether a summary prefetches, with `walk.after`.
};

// What the tasks of one round have in common.
struct WalkPlan {
  RowLayout layout;
  int64_t tiles;       // In a row.
  int64_t parts;       // A group's rows are split into this many walks,
  int64_t part_steps;  // each this long.
  int64_t ahead;       // How far ahead inputs are fetched, in elements.
  bool non_temporal;   // Whether results are too large to stay in the caches.
  // When tasks share a row's tiles, each round stores one more summary for every tile.
  bool shares_rows;
  int known_summaries;
  SummaryArray summaries;
  Buffer inputs[kMaxInputs];
  void* partial_sums[kMaxSums];  // Null where this round stores none.
};

struct WalkTask {
  int64_t first_walk, end_walk;  // Walks are numbered by group, then part.
  int64_t first_tile, end_tile;
};

using RunTask = void (*)(const void* problem, const WalkPlan& plan, const WalkTask& task);

// kRowMemoryBytes that belong to the calling thread.
void* thread_row_memory();

void run_row_job(const RowJob& job, RunTask run_task, const void* problem, Workspace workspace,
                 const Threads& threads);

}  // namespace jaxnorm::cpu
