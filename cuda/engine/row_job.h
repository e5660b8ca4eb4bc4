// The row engine, on the host: plans an operation and launches its kernels.
#pragma once

#include <span>

#include "common/row_layout.h"
#include "cuda/core/device.h"
#include "cuda/engine/walk_plan.h"
#include "cuda/tuning/row_tuning.h"

namespace jaxnorm::gpu {

// Whether a parameter is absent, or an aligned vector of float32 or of x's type.
inline bool is_plain(const Parameter& parameter, Dtype of_x) {
  const bool fits = parameter.dtype == Dtype::kFloat32 || parameter.dtype == of_x;
  const bool aligned = reinterpret_cast<uintptr_t>(parameter.data) % 16 == 0;
  return !parameter || (fits && aligned && parameter.column_stride == 1);
}

// What one call moves. Absent buffers keep their places.
struct RowJob {
  const RowLayout& layout;
  Dtype arithmetic;
  std::span<const Buffer> streams;  // Inputs of x's shape, as `walk.read` numbers them.
  std::span<const Buffer> results;  // Outputs of x's shape.
  std::span<const Buffer> sums;     // Column sums, as `walk.store_sum` numbers them.
  int summaries;                    // How many times a row calls `walk.summarize`.
  const RowTuning& tuning;
  Parameter last_read = {};  // int32. Later columns are not read. It needs kMasksOverhang.
  bool has_plain_parameters = false;
};

// An operation's compiled kernels.
struct RowKernels {
  static constexpr int kMaxPacks = 4;

  int max_packs;
  int tiled_packs;
  const void* one_tile[kMaxPacks + 1];  // By packs. Null where `tiled` has to serve.
  const void* single[kMaxPacks + 1];    // The same for few rows (single_row.cuh), or null.
  const void* tiled;                    // With tiled_packs.
  const void* merge[kMaxSummaries];     // For each summary; they take MergeArguments.
};

struct MergeArguments {
  SummaryTable summaries;
  int index;
};

// `plan` is the part of the kernels' `argument` that is filled in here.
void run_row_job(const RowJob& job, const RowKernels& kernels, WalkPlan& plan, const void* argument,
                 Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
