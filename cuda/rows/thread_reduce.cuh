// Row reductions (reduce.cuh) of one input with short rows.
//
// Much of a batch of aligned packs would lie outside such a row, and all of it would need a mask.
// So a block copies its rows to shared memory as one run, and each thread reads one row from its
// first value on.
#pragma once

#include "cuda/core/pack.cuh"
#include "cuda/core/staging.cuh"
#include "cuda/rows/plans.h"

namespace jaxnorm::gpu {

template <typename Op, int kPacks>
JAXNORM_DEVICE auto read_values(const uint4* shared, Dtype dtype, int first) {
  Values<typename Op::Real, kPacks> values;
  Op::Types::with(dtype, [&]<typename T>(T) {
    const T* const source = reinterpret_cast<const T*>(shared) + first;
    unrolled<kPacks * kPackSize>([&](int i) { values[i] = widen(source[i]); });
  });
  return values;
}

template <typename Op>
JAXNORM_KERNEL(kMaxReduceThreads, sizeof(typename Op::Real) == 4 ? 5 : 2)
jaxnorm_thread_row_reduce(JAXNORM_ARGUMENT RowArguments<Op, ThreadRowReducePlan> arguments) {
  const Op& op = arguments.first;
  const ThreadRowReducePlan& plan = arguments.second;
  extern __shared__ uint4 block_rows[];
  const Buffer& x = plan.x;
  const int64_t rows = plan.rows;
  const int width = plan.width;
  const int64_t first_row = int64_t{blockIdx.x} * blockDim.x, row = first_row + threadIdx.x;
  const int count = lesser<int64_t>(rows - first_row, blockDim.x) * width;
  Op::Types::with_size(x.dtype, [&]<typename T>(T) {
    Stager(threadIdx.x, blockDim.x)
        .start_loading(block_rows, x.as<T>() + first_row * width, count, count);
  });
  commit_copies();
  const auto found = op.look_up(lesser(row, rows - 1));
  sync_warp();  // The assembler would move those loads behind the wait.
  wait_for_copies<0>();
  sync_block();
  if (row >= rows) return;

  typename Op::Summary summary{};
  int next = threadIdx.x * width, left = width;
#pragma unroll 1
  for (; left >= 2 * kPackSize; next += 2 * kPackSize, left -= 2 * kPackSize) {
    const auto values = read_values<Op, 2>(block_rows, x.dtype, next);
    op.add(summary, values.kEveryElement, values);
  }
#pragma unroll 1
  for (; left > 0; next += kPackSize, left -= kPackSize) {
    op.add(summary, pack_bits(0, left), read_values<Op, 1>(block_rows, x.dtype, next));
  }
  op.finish(row, summary, found);
}

}  // namespace jaxnorm::gpu
