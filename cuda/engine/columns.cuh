// Turns an operation into the column engine's kernels.
//
// An operation is a template of its arrays' Types (pack.cuh) and its kVector, with
//   Real, kStreams, Summary
//   kResidentThreads       how many of its threads must fit a multiprocessor's registers
//   problem                which may have close_channel or close_group (common/column_layout.h)
//   operator()(slab)       its code (slab.cuh)
#pragma once

#include "cuda/engine/slab.cuh"

namespace jaxnorm::gpu {

template <typename Op>
struct SlabArguments {
  SlabLaunch launch;
  Op op;
};

template <typename Op>
__global__ void __launch_bounds__(sizeof(typename Op::Real) == 4 ? Op::kResidentThreads
                                                                 : kSlabThreads,
                                  1)
    jaxnorm_columns(const __grid_constant__ SlabArguments<Op> arguments) {
  extern __shared__ uint4 shared[];
  Slab<Op> slab(arguments.launch, reinterpret_cast<char*>(shared));
  do arguments.op(slab);
  while (slab.next());
}

// A team of threads for each channel or group.
template <typename Op>
__global__ void __launch_bounds__(kSlabThreads)
    jaxnorm_merge_parts(const __grid_constant__ SlabArguments<Op> arguments) {
  using Summary = typename Op::Summary;
  constexpr bool kByChannel = ClosesChannels<decltype(Op::problem), Summary>;
  const SlabLaunch& launch = arguments.launch;
  const ChannelTable& table = launch.summaries;
  const int team = launch.merge_team, rank = threadIdx.x & (team - 1);
  const int64_t members = kByChannel ? 1 : launch.layout.members;
  const int64_t index = (int64_t{blockIdx.x} * kSlabThreads + threadIdx.x) >> (__ffs(team) - 1);
  const int64_t count = index * members < table.channels ? members * table.parts : 0;
  const Summary* of_part = table.parts_of<Summary>(index * members);
  Summary summary = rank < count ? of_part[rank] : Summary{};
#pragma unroll 2
  for (int64_t part = rank + team; part < count; part += team)
    summary = merge(summary, of_part[part]);
  summary = merge_threads(summary, team);
  if (rank != 0 || count == 0) return;
  if constexpr (kByChannel) {
    summary = arguments.op.problem.close_channel(index / launch.channels, index % launch.channels,
                                                 summary, true);
  } else {
    close_group(arguments.op.problem, 0, index, summary);
  }
  table.merged<Summary>()[index] = summary;
}

template <template <typename, int> typename Op, typename Problem>
void run_columns(const Problem& problem, const ColumnJob& job, Workspace workspace, Stream stream) {
  const auto run = [&]<typename Chosen>(Chosen op) {
    // The variants of one arithmetic have the same arguments, and share the merging kernel.
    using Merging = Op<AnyType<typename Chosen::Real>, 1>;
    static_assert(sizeof(Merging) == sizeof(Chosen));
    SlabArguments<Chosen> arguments{{}, op};
    const ColumnKernels kernels{reinterpret_cast<const void*>(jaxnorm_columns<Chosen>),
                                reinterpret_cast<const void*>(jaxnorm_merge_parts<Merging>),
                                !ClosesChannels<Problem, typename Chosen::Summary>};
    run_column_job(job, kernels, arguments.launch, &arguments, workspace, stream);
  };
  const Dtype dtype = job.streams[0].dtype;
  const int vector = job.vector();
  if (vector == 8 && dtype == Dtype::kBfloat16) return run(Op<OneType<Bfloat16>, 8>{problem});
  if (vector == 8) return run(Op<OneType<Float16>, 8>{problem});
  if (vector == 4) return run(Op<AnyType<float>, 4>{problem});
  if (dtype != Dtype::kFloat64) return run(Op<AnyType<float>, 1>{problem});
  run(Op<AnyType<double>, 1>{problem});
}

}  // namespace jaxnorm::gpu
