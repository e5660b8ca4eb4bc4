// Row reductions: kernels that write only a few numbers for each row.
//
// No value has to stay on chip, so each thread reduces its share of a row alone, and the team
// merges its summaries once, at the end. With only 2 bytes read for each value, more shuffles would
// bound the kernel.
#pragma once

#include "cuda/core/pack.cuh"
#include "cuda/core/team.cuh"
#include "cuda/rows/plans.h"

namespace jaxnorm::gpu {

// It also has `add(summary, inside, values...)`, which takes a fragment of each input, of which the
// values count whose bit is in `inside`.
// Only a kernel may check it: for clang, device functions do not exist in host code.
template <typename Op>
concept RowReduction = requires(const Op op, typename Op::Summary summary, int64_t row) {
  typename Op::Problem;
  typename Op::Types;
  requires Op::kInputs == 1 || Op::kInputs == 2;
  // One thread finishes the row. What it needs for that, `look_up` loads while the row is read.
  op.finish(row, summary, op.look_up(row));
};

// A thread's packs of one chunk, a batch at a time. Columns count from the chunk's first pack.
template <typename T, typename Real, int kPacks>
class Batches {
 public:
  // The array ends `left` elements after `start`.
  JAXNORM_DEVICE Batches(const T* start, int begin, int end, int64_t left, int team)
      : start_(start),
        begin_(begin),
        end_(end),
        stride_(team * kPackSize),
        column_((threadIdx.x & (team - 1)) * kPackSize),
        readable_(reinterpret_cast<uintptr_t>(start) % sizeof(uint4) == 0
                      ? lesser<int64_t>(left, end + kPackSize)
                      : 0),
        batch_(load()) {}

  // A bit for each of the next batch's values that is in the chunk.
  JAXNORM_DEVICE uint32_t inside() const { return batch_.inside; }

  JAXNORM_DEVICE Values<Real, kPacks> take() {
    Values<Real, kPacks> values;
    unrolled<kPacks>([&](int p) { batch_.packs[p].widen_to(values.pack(p)); });
    batch_ = load();  // It arrives during the arithmetic.
    return values;
  }

 private:
  struct Batch {
    Pack<T> packs[kPacks];
    uint32_t inside;
  };

  JAXNORM_DEVICE Batch load() {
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
  Batch batch_;
};

template <typename Op, typename Found>
JAXNORM_DEVICE void finish_row(const Op& op, const RowReducePlan& plan, int64_t row,
                               typename Op::Summary summary, Found found) {
  if (plan.wanted) return plan.wanted.store<typename Op::Real>(row, summary);
  op.finish(row, summary, found);
}

template <typename Op>
JAXNORM_KERNEL(kMaxReduceThreads, Op::Types::kUniform ? 3 : 2)
jaxnorm_row_reduce(JAXNORM_ARGUMENT RowArguments<Op, RowReducePlan> arguments) {
  static_assert(RowReduction<Op>);
  const Op& op = arguments.first;
  const RowReducePlan& plan = arguments.second;
  const RowReduceTiling& tiling = plan.tiling;
  const int64_t job =
      (int64_t{blockIdx.x} * tiling.threads + threadIdx.x) >> (__ffs(tiling.team) - 1);
  const uint32_t chunks = tiling.chunks, chunk = chunks > 1 ? blockIdx.x % chunks : 0;
  const int64_t row = chunks > 1 ? blockIdx.x / chunks : job;

  const bool leads = (threadIdx.x & (tiling.team - 1)) == 0 && row < plan.rows;
  typename Op::Summary summary{};
  auto found = decltype(op.look_up(row))();
  if (row < plan.rows) {
    // Packs start at multiples of 8 in the whole array.
    const int chunk_width = tiling.chunk_packs * kPackSize;
    const int64_t offset = row * plan.width;
    const int64_t first = int64_t{chunk} * chunk_width - offset % kPackSize;
    const auto batches_of = [&]<typename T>(T, const Buffer& input) {
      // 64 bytes of a single input. Two inputs need as many packs each, whatever their types.
      constexpr int kPacks = 8 / (Op::kInputs == 1 ? sizeof(T) : sizeof(typename Op::Real));
      return Batches<T, typename Op::Real, kPacks>(
          input.as<T>() + offset + first, greater<int64_t>(-first, 0),
          lesser<int64_t>(plan.width - first, chunk_width), plan.rows * plan.width - offset - first,
          tiling.team);
    };
    const auto reduce = [&](auto batches, auto... others) {
      if (leads && chunks == 1) found = op.look_up(row);
      while (const uint32_t inside = batches.inside())
        op.add(summary, inside, batches.take(), others.take()...);
    };
    Op::Types::with(plan.inputs[0].dtype, [&](auto type) {
      if constexpr (Op::kInputs == 1) {
        reduce(batches_of(type, plan.inputs[0]));
      } else {
        Op::Types::with(plan.inputs[1].dtype, [&](auto second_type) {
          reduce(batches_of(type, plan.inputs[0]), batches_of(second_type, plan.inputs[1]));
        });
      }
    });
  }
  summary = merge_threads(summary, tiling.team);
  if (!leads) return;
  if (chunks > 1) {
    static_cast<typename Op::Summary*>(plan.chunk_summaries)[blockIdx.x] = summary;
  } else {
    finish_row(op, plan, row, summary, found);
  }
}

// One block for each row.
template <typename Op>
JAXNORM_KERNEL(kMaxBlockThreads, 1)
jaxnorm_merge_chunks(JAXNORM_ARGUMENT RowArguments<Op, RowReducePlan> arguments) {
  const Op& op = arguments.first;
  const RowReducePlan& plan = arguments.second;
  const int64_t chunks = plan.tiling.chunks;
  const auto* of_chunk =
      static_cast<typename Op::Summary*>(plan.chunk_summaries) + blockIdx.x * chunks;
  auto summary = threadIdx.x < chunks ? of_chunk[threadIdx.x] : typename Op::Summary{};
  const auto found = op.look_up(blockIdx.x);
  for (int64_t chunk = threadIdx.x + blockDim.x; chunk < chunks; chunk += blockDim.x) {
    summary = merge(summary, of_chunk[chunk]);
  }
  summary = chunks < kWarpSize ? merge_lanes(summary, chunks) : merge_threads(summary, blockDim.x);
  if (threadIdx.x == 0) finish_row(op, plan, blockIdx.x, summary, found);
}

}  // namespace jaxnorm::gpu
