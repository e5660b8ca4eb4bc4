// Turns an operation into the row engine's kernels.
//
// An operation is a struct with
//   Types, Real                  its arrays' types (pack.cuh) and its arithmetic
//   kMaxPacks                    how much of a row a thread can hold
//   kTiledPacks                  optionally, less for a row that has several tiles
//   kNeverNarrow                 optionally, that narrow rows are too rare for kernels of their own
//   kResidentThreads             optionally, more than a block, to bound its registers
//   kMasksOverhang               optionally, that it needs no zeros outside the row
//   kDirect                      optionally, that it uses only what direct_walk.cuh offers
//   kSoloPacks                   optionally, up to which size a thread takes a row alone
//   kStreams, Summaries          how many inputs it reads, and a tuple of what it reduces a row to
//   operator()(walk)             its code (row_walk.cuh)
#pragma once

#include <tuple>
#include <utility>

#include "cuda/engine/direct_walk.cuh"
#include "cuda/engine/row_job.h"
#include "cuda/engine/row_walk.cuh"
#include "cuda/engine/solo_walk.cuh"

namespace jaxnorm::gpu {

// An operation's direct kernels. One without parameters can afford rows that a cluster holds.
enum class Direct { kNever, kBare, kWithParameters, kWithTiles };

template <typename Plan, typename Op>
struct RowArguments {
  Plan plan;
  Op op;
};

template <typename Op>
constexpr int kResidentThreads = kMaxBlockThreads;
template <typename Op>
  requires requires { Op::kResidentThreads; }
constexpr int kResidentThreads<Op> = Op::kResidentThreads;

template <typename Op, WalkForm kForm, int kPacks>
JAXNORM_KERNEL(kResidentThreads<Op>, 1)
jaxnorm_rows(JAXNORM_ARGUMENT RowArguments<WalkPlan, Op> arguments) {
  __shared__ WalkStorage<typename Op::Real> storage;
  extern __shared__ uint4 queue[];
  RowWalk<Op, kForm, kPacks> walk(arguments.plan, storage, queue);
  arguments.op(walk);
}

template <typename Op, DirectForm kForm, int kPacks, typename Given>
JAXNORM_KERNEL(kMaxBlockThreads, std::is_void_v<Given> ? 1 : 2)
jaxnorm_direct_rows(JAXNORM_ARGUMENT RowArguments<DirectPlan, Op> arguments) {
  __shared__ WalkStorage<float> storage;
  DirectWalk<Op, kForm, kPacks, Given> walk(arguments.plan, storage);
  arguments.op(walk);
}

template <typename Op, int kPacks>
JAXNORM_KERNEL(kSoloBlockThreads, kMaxBlockThreads / kSoloBlockThreads)
jaxnorm_solo_rows(JAXNORM_ARGUMENT RowArguments<SoloPlan, Op> arguments) {
  extern __shared__ uint4 chunks[];
  SoloWalk<Op, kPacks> walk(arguments.plan, chunks);
  arguments.op(walk);
}

// One warp for each row.
template <typename Summary>
JAXNORM_KERNEL(kWarpSize, 1)
jaxnorm_merge_tiles(const MergeArguments arguments) {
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
constexpr bool kNeverNarrow = false;
template <typename Op>
  requires requires { Op::kNeverNarrow; }
constexpr bool kNeverNarrow<Op> = Op::kNeverNarrow;

// Types of over 16 bits have the time for a larger team's idle lanes.
template <typename Op>
constexpr RowForms kForms{Op::kMaxPacks, kTiledPacks<Op>, !kNeverNarrow<Op> && Op::Types::kUniform};

template <typename Op>
constexpr Direct kDirect = Direct::kNever;
template <typename Op>
  requires requires { Op::kDirect; }
constexpr Direct kDirect<Op> = Op::kDirect;

template <typename Op>
constexpr int kSoloPacks = 0;
template <typename Op>
  requires requires { Op::kSoloPacks; }
constexpr int kSoloPacks<Op> = Op::kSoloPacks;

template <int kFewest, int kMost, typename Body>
void for_packs(Body body) {
  [&]<int... kMore>(std::integer_sequence<int, kMore...>) {
    (body.template operator()<kFewest + kMore>(), ...);
  }(std::make_integer_sequence<int, kMost - kFewest + 1>{});
}

template <typename Op>
DirectKernels direct_kernels_of() {
  using Stored = typename Op::Types::Stored;
  constexpr DirectForm kLikeWalk = DirectForm::kLikeWalk, kNarrow = DirectForm::kNarrow;
  DirectKernels kernels{};
  const auto add = [&]<typename Given>(bool wide) {
    kernels.narrow[wide] = address_of(jaxnorm_direct_rows<Op, kNarrow, kFewestDirectPacks, Given>);
    for_packs<kFewestDirectPacks, Op::kMaxPacks>([&]<int kPacks>() {
      kernels.like_walk[wide][kPacks] =
          address_of(jaxnorm_direct_rows<Op, kLikeWalk, kPacks, Given>);
    });
  };
  add.template operator()<Stored>(false);
  if constexpr (kDirect<Op> == Direct::kWithParameters) {
    add.template operator()<float>(true);
    for_packs<kFewestDirectPacks, Op::kMaxPacks>([&]<int kPacks>() {
      kernels.brief[kPacks] = address_of(jaxnorm_direct_rows<Op, kLikeWalk, kPacks, void>);
    });
  } else if constexpr (kDirect<Op> == Direct::kWithTiles) {
    kernels.cluster = address_of(jaxnorm_direct_rows<Op, DirectForm::kCluster, kMaxPacks, Stored>);
  }
  return kernels;
}

template <typename Op>
RowKernels kernels_of() {
  RowKernels kernels{.forms = kForms<Op>};
  kernels.tiled = address_of(jaxnorm_rows<Op, WalkForm::kTiled, kTiledPacks<Op>>);
  if constexpr (kForms<Op>.has_narrow) {
    for_packs<2, Op::kMaxPacks>([&]<int kPacks>() {
      kernels.narrow[kPacks] = address_of(jaxnorm_rows<Op, WalkForm::kNarrow, kPacks>);
    });
  }
  if constexpr (sizeof(typename Op::Real) == 4) {  // float64 is untuned: one kernel serves it.
    for_packs<1, Op::kMaxPacks>([&]<int kPacks>() {
      kernels.one_tile[kPacks] = address_of(jaxnorm_rows<Op, WalkForm::kOneTile, kPacks>);
    });
  }
  [&]<typename... Summary>(std::tuple<Summary...>*) {
    [[maybe_unused]] int index = 0;
    ((kernels.merge[index++] = address_of(jaxnorm_merge_tiles<Summary>)), ...);
  }(static_cast<typename Op::Summaries*>(nullptr));
  return kernels;
}

// False if the job needs a walk, and nothing was launched.
template <typename Op>
bool try_direct_rows(const Op& op, const RowJob& job, Stream stream) {
  if constexpr (Op::Types::kUniform && kDirect<Op> != Direct::kNever) {
    const RowTiling walked = tiling_of(job, kForms<Op>);
    RowArguments<DirectPlan, Op> arguments{{}, op};
    return run_direct_job(job, walked, direct_kernels_of<Op>(), arguments.plan, &arguments, stream);
  }
  return false;
}

// Likewise.
template <typename Op>
bool try_solo_rows(const Op& op, const RowJob& job, Workspace workspace, Stream stream) {
  if constexpr (kSoloPacks<Op> > 0 && sizeof(typename Op::Real) == 4) {
    SoloKernels kernels{};
    for_packs<1, kSoloPacks<Op>>(
        [&]<int kPacks>() { kernels[kPacks] = address_of(jaxnorm_solo_rows<Op, kPacks>); });
    RowArguments<SoloPlan, Op> arguments{{}, op};
    return run_solo_job(job, kernels, arguments.plan, &arguments, workspace, stream);
  }
  return false;
}

template <typename Op>
void run_rows(const Op& op, const RowJob& job, Workspace workspace, Stream stream) {
  if (try_solo_rows(op, job, workspace, stream) || try_direct_rows(op, job, stream)) return;
  RowArguments<WalkPlan, Op> arguments{{}, op};
  run_row_job(job, kernels_of<Op>(), arguments.plan, &arguments, workspace, stream);
}

}  // namespace jaxnorm::gpu
