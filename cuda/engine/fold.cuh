// Folds: reductions of rows that write only a few numbers for each.
//
// Nothing has to stay on chip, so each thread runs through its share of a row alone and the team
// meets once, at the end. At one read of 16-bit values there is no time for more.
//
// An operation is a struct with
//   Types, Real, Summary
//   add(summary, values, inside)   takes those values whose bit in `inside` is set
//   look_up(row)                   loads what `finish` needs, while the row is being read
//   finish(row, summary, found)    called by one thread
#pragma once

#include "cuda/core/device.h"
#include "cuda/core/pack.cuh"
#include "cuda/core/team.cuh"
#include "cuda/engine/short_fold.cuh"
#include "cuda/tuning/fold_plan.h"

namespace jaxnorm::gpu {

template <typename Op>
struct FoldArguments {
  Op op;
  Buffer x;
  int64_t rows;
  int64_t width;
  FoldPlan plan;
  typename Op::Summary* of_chunks;
};

// A thread's packs of one chunk, a batch at a time. Columns count from the chunk's first pack.
template <typename T>
class Batches {
 public:
  static constexpr int kPacks = 8 / sizeof(T);  // 64 bytes.

  struct Batch {
    Pack<T> packs[kPacks];
    uint32_t inside;
  };

  // The array ends `left` elements after `start`.
  JAXNORM_DEVICE Batches(const T* start, int begin, int end, int64_t left, int team)
      : start_(start),
        begin_(begin),
        end_(end),
        stride_(team * kPackSize),
        column_((threadIdx.x & (team - 1)) * kPackSize),
        readable_(reinterpret_cast<uintptr_t>(start) % sizeof(uint4) == 0
                      ? lesser<int64_t>(left, end + kPackSize)
                      : 0) {}

  JAXNORM_DEVICE Batch next() {
    Batch batch;
    const int batch_end = column_ + (kPacks - 1) * stride_ + kPackSize;
    if (__builtin_expect(column_ >= begin_ && batch_end <= lesser(end_, readable_), true)) {
      unrolled<kPacks>(
          [&](int p) { batch.packs[p] = Pack<T>::load(start_ + column_ + p * stride_); });
      batch.inside = Values<T, kPacks>::kEveryElement;
    } else {
      batch = {};
      unrolled<kPacks>([&](int p) {
        batch.inside |= load_edge(column_ + p * stride_, batch.packs[p]) << p * kPackSize;
      });
    }
    column_ += kPacks * stride_;
    return batch;
  }

 private:
  JAXNORM_DEVICE uint32_t load_edge(int column, Pack<T>& pack) const {
    if (column >= end_) return 0;
    const uint32_t inside = pack_bits(column - begin_, end_ - begin_);
    if (__builtin_expect(column + kPackSize <= readable_, true)) {
      pack = Pack<T>::load(start_ + column);
    } else {
      rarely(true, [&] { pack = Pack<T>::load_part(inside, start_ + column); });
    }
    return inside;
  }

  const T* start_;
  int begin_;
  int end_;
  int stride_;
  int column_;
  int readable_;  // Where whole packs end.
};

template <typename Op>
JAXNORM_KERNEL(kMaxFoldThreads, Op::Types::kUniform ? 3 : 2)
jaxnorm_fold(JAXNORM_ARGUMENT FoldArguments<Op> arguments) {
  const FoldPlan& plan = arguments.plan;
  const int64_t job = (int64_t{blockIdx.x} * plan.threads + threadIdx.x) >> (__ffs(plan.team) - 1);
  const uint32_t chunks = plan.chunks, chunk = chunks > 1 ? blockIdx.x % chunks : 0;
  const int64_t row = chunks > 1 ? blockIdx.x / chunks : job;

  const bool leads = (threadIdx.x & (plan.team - 1)) == 0 && row < arguments.rows;
  typename Op::Summary summary{};
  auto found = decltype(arguments.op.look_up(row))();
  if (row < arguments.rows) {
    Op::Types::with(arguments.x.dtype, [&]<typename T>(T) {
      // Packs start at multiples of 8 in the whole array.
      const int chunk_width = plan.chunk_packs * kPackSize;
      const int64_t offset = row * arguments.width;
      const int64_t first = int64_t{chunk} * chunk_width - offset % kPackSize;
      Batches<T> batches(arguments.x.template as<T>() + offset + first, greater<int64_t>(-first, 0),
                         lesser<int64_t>(arguments.width - first, chunk_width),
                         arguments.rows * arguments.width - offset - first, plan.team);
      auto batch = batches.next();
      if (leads && chunks == 1) found = arguments.op.look_up(row);
      while (batch.inside) {
        Values<typename Op::Real, Batches<T>::kPacks> values;
        unrolled<Batches<T>::kPacks>([&](int p) { batch.packs[p].widen_to(values.pack(p)); });
        const uint32_t inside = batch.inside;
        batch = batches.next();  // It arrives during the arithmetic.
        arguments.op.add(summary, values, inside);
      }
    });
  }
  summary = merge_threads(summary, plan.team);
  if (!leads) return;
  if (chunks > 1) {
    arguments.of_chunks[blockIdx.x] = summary;
  } else {
    arguments.op.finish(row, summary, found);
  }
}

// One block for each row.
template <typename Op>
JAXNORM_KERNEL(kMaxBlockThreads, 1)
jaxnorm_finish_fold(JAXNORM_ARGUMENT FoldArguments<Op> arguments) {
  const int64_t chunks = arguments.plan.chunks;
  const auto* of_chunk = arguments.of_chunks + blockIdx.x * chunks;
  auto summary = threadIdx.x < chunks ? of_chunk[threadIdx.x] : typename Op::Summary{};
  const auto found = arguments.op.look_up(blockIdx.x);
  for (int64_t chunk = threadIdx.x + blockDim.x; chunk < chunks; chunk += blockDim.x) {
    summary = merge(summary, of_chunk[chunk]);
  }
  summary = chunks < kWarpSize ? merge_lanes(summary, chunks) : merge_threads(summary, blockDim.x);
  if (threadIdx.x == 0) arguments.op.finish(blockIdx.x, summary, found);
}

template <typename Op>
void run_fold(const Op& op, Buffer x, int64_t rows, int64_t width, int thread_packs,
              Workspace workspace, Stream stream) {
  if (try_short_fold(op, x, rows, width, stream)) return;
  using Summary = typename Op::Summary;
  const FoldPlan plan = plan_fold(width, size_of(x.dtype), thread_packs);
  const int64_t blocks = ceil_div<int64_t>(rows * plan.chunks * plan.team, plan.threads);
  FoldArguments<Op> arguments{op, x, rows, width, plan, nullptr};
  if (plan.chunks > 1) {
    arguments.of_chunks =
        static_cast<Summary*>(workspace.take(rows * plan.chunks * sizeof(Summary)));
  }
  launch(address_of(jaxnorm_fold<Op>), {blocks, plan.threads}, &arguments, stream);
  if (plan.chunks == 1) return;
  const int threads = plan.chunks <= 4 * kWarpSize ? kWarpSize : kMaxBlockThreads;
  launch(address_of(jaxnorm_finish_fold<Op>), {rows, threads}, &arguments, stream);
}

}  // namespace jaxnorm::gpu
