// Turns an operation into the row engine's kernels.
//
// An operation is a struct with
//   Types, Real                  its arrays' types (pack.cuh) and its arithmetic
//   kMaxPacks                    how much of a row a thread can hold
//   kTiledPacks                  optionally, less for a row that has several tiles
//   kResidentThreads             optionally, more than a block, to bound its registers
//   kMasksOverhang               optionally, that it needs no zeros outside the row
//   kSuitsSingleRows             optionally, that it uses only what single_row.cuh offers
//   kStreams, Summaries          how many inputs it reads, and a tuple of what it reduces a row to
//   operator()(walk)             its code (row_walk.cuh)
#pragma once

#include <tuple>
#include <utility>

#include "cuda/engine/row_job.h"
#include "cuda/engine/row_walk.cuh"
#include "cuda/engine/single_row.cuh"

namespace jaxnorm::gpu {

template <typename Op>
struct RowArguments {
  WalkPlan plan;
  Op op;
};

template <typename Op>
constexpr int kResidentThreads = kMaxBlockThreads;
template <typename Op>
  requires requires { Op::kResidentThreads; }
constexpr int kResidentThreads<Op> = Op::kResidentThreads;

template <typename Op, int kPacks, bool kTiled>
__global__ void __launch_bounds__(kResidentThreads<Op>, 1)
    jaxnorm_rows(const __grid_constant__ RowArguments<Op> arguments) {
  __shared__ WalkStorage<typename Op::Real> storage;
  extern __shared__ uint4 queue[];
  RowWalk<Op, kPacks, kTiled> walk(arguments.plan, storage, queue);
  arguments.op(walk);
}

template <typename Op, int kPacks>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    jaxnorm_single_rows(const __grid_constant__ RowArguments<Op> arguments) {
  __shared__ typename Team<float>::Storage storage;
  SingleRow<Op, kPacks> walk(arguments.plan, storage);
  arguments.op(walk);
}

// One warp for each row.
template <typename Summary>
__global__ void jaxnorm_merge_tiles(const MergeArguments arguments) {
  const SummaryTable& table = arguments.summaries;
  Summary summary{};
  if (threadIdx.x < table.tiles) summary = table.of_tile<Summary>(blockIdx.x, threadIdx.x);
  for (int64_t tile = threadIdx.x + kWarpSize; tile < table.tiles; tile += kWarpSize) {
    summary = merge(summary, table.of_tile<Summary>(blockIdx.x, tile));
  }
  summary = merge_lanes(summary, kWarpSize);
  if (threadIdx.x == 0) table.merged<Summary>(blockIdx.x, arguments.index) = summary;
}

template <typename Op>
constexpr int kTiledPacks = Op::kMaxPacks;
template <typename Op>
  requires requires { Op::kTiledPacks; }
constexpr int kTiledPacks<Op> = Op::kTiledPacks;

template <typename Op>
constexpr bool kSuitsSingleRows = false;
template <typename Op>
  requires requires { Op::kSuitsSingleRows; }
constexpr bool kSuitsSingleRows<Op> = Op::kSuitsSingleRows;

template <typename Op>
RowKernels kernels_of() {
  const auto address = [](auto* kernel) { return reinterpret_cast<const void*>(kernel); };
  RowKernels kernels{Op::kMaxPacks, kTiledPacks<Op>, {}, {}, {}, {}};
  kernels.tiled = address(jaxnorm_rows<Op, kTiledPacks<Op>, true>);
  const auto for_packs = [](auto body) {
    [&]<int... kFewer>(std::integer_sequence<int, kFewer...>) {
      (body.template operator()<kFewer + 1>(), ...);
    }(std::make_integer_sequence<int, Op::kMaxPacks>{});
  };
  if constexpr (sizeof(typename Op::Real) == 4) {  // float64 is untuned: one kernel serves it.
    for_packs(
        [&]<int kPacks> { kernels.one_tile[kPacks] = address(jaxnorm_rows<Op, kPacks, false>); });
  }
  if constexpr (kSuitsSingleRows<Op>) {
    for_packs(
        [&]<int kPacks> { kernels.single[kPacks] = address(jaxnorm_single_rows<Op, kPacks>); });
  }
  [&]<typename... Summary>(std::tuple<Summary...>*) {
    [[maybe_unused]] int index = 0;
    ((kernels.merge[index++] = address(jaxnorm_merge_tiles<Summary>)), ...);
  }(static_cast<typename Op::Summaries*>(nullptr));
  return kernels;
}

template <typename Op>
void run_rows(const Op& op, const RowJob& job, Workspace workspace, Stream stream) {
  RowArguments<Op> arguments{{}, op};
  run_row_job(job, kernels_of<Op>(), arguments.plan, &arguments, workspace, stream);
}

}  // namespace jaxnorm::gpu
