// The row engine, on the host: plans an operation and launches its kernels.
#pragma once

#include <algorithm>
#include <span>

#include "common/row_layout.h"
#include "cuda/core/device.h"
#include "cuda/engine/walk_plan.h"
#include "cuda/tuning/row_tuning.h"

namespace jaxnorm::gpu {

// For one element of each array that is present.
template <typename Array>
int value_bytes(std::span<const Array> arrays) {
  int bytes = 0;
  for (const Buffer& array : arrays) bytes += array ? size_of(array.dtype) : 0;
  return bytes;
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
  Parameter last_read = {};  // int32. Later columns need not be read. It needs kMasksOverhang.
  // For a direct kernel: every parameter with a value for each column, and such booleans.
  std::span<const Parameter> parameters = {};
  Parameter where = {};
  bool suits_direct = true;

  bool has_sums() const { return std::ranges::any_of(sums, &Buffer::data); }
  bool is_aligned() const {
    return std::ranges::all_of(streams, &Buffer::is_aligned) &&
           std::ranges::all_of(results, &Buffer::is_aligned);
  }
};

// An operation's compiled kernels.
struct RowKernels {
  RowForms forms;
  const void* narrow[kMaxPacks + 1] = {};    // By packs.
  const void* one_tile[kMaxPacks + 1] = {};  // Null where `tiled` has to serve.
  const void* tiled = nullptr;
  const void* merge[kMaxSummaries] = {};  // For each summary; they take MergeArguments.
};

struct MergeArguments {
  SummaryTable summaries;
  int index;
};

RowTiling tiling_of(const RowJob& job, const RowForms& forms);

// `plan` is the part of the kernels' `argument` that is filled in here.
void run_row_job(const RowJob& job, const RowKernels& kernels, WalkPlan& plan, const void* argument,
                 Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
