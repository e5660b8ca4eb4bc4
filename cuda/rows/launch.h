// The row engine, on the host: has a kernel chosen for a job, and launches it.
#pragma once

#include "common/row_workspace.h"
#include "cuda/core/device.h"
#include "cuda/rows/job.h"
#include "cuda/rows/traits.h"

namespace jaxnorm::gpu {

inline constexpr int kMostArgumentBytes = 4096;  // Of a kernel, on every card.

// An operation's compiled kernels.
struct RowKernels {
  RowTraits traits;
  const void* by_id[int(RowKernel::kCount)][int(ParameterType::kCount)][kMaxPacks] = {};
  // They join a row's parts between launches: one for each summary.
  const void* merge[kMaxSummaries] = {};
  int summary_bytes = 0;  // Of a row reduction.

  auto& at(RowKernelId id) { return by_id[int(id.kind)][int(id.parameters)][id.packs - 1]; }
  auto at(RowKernelId id) const { return by_id[int(id.kind)][int(id.parameters)][id.packs - 1]; }
};

using RawBytes = std::span<const std::byte>;

template <typename T>
RawBytes bytes_of(const T& value) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMostArgumentBytes / 2);
  return std::as_bytes(std::span(&value, 1));
}

// Besides their plan, row reductions take `reduction` as an argument, and the other kinds `op`.
void launch_rows(const RowJob& job, const RowKernels& kernels, RawBytes op, RawBytes reduction,
                 Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
