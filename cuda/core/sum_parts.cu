#include "cuda/core/sum_parts.h"

#include "cuda/core/divisor.h"
#include "cuda/core/overlap.cuh"
#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocks = 3;  // On a multiprocessor, so that the usual widths take one wave.
// The parts are few and in L2, so latency sets the time. A thread keeps this many loads in flight,
constexpr int kLoadsInFlight = 8;
// and a column is shared among up to this many threads, which still read whole sectors.
constexpr int kMaxSlices = 64;
// Thousands of parts need more threads than that, at the price of sectors read in part.
constexpr int kMaxPartialSlices = 256;

struct Arguments {
  PartialSums sums;
  int column_shift;  // A block has 2 to this power of columns.
  Divisor by_blocks_in_row, by_count;
};

template <typename Real>
JAXNORM_KERNEL(kThreads, sizeof(Real) == 4 ? kBlocks : 1)
jaxnorm_sum_parts(JAXNORM_ARGUMENT Arguments arguments) {
  __shared__ Real of_thread[kThreads];
  const auto& [sums, column_shift, by_blocks_in_row, by_count] = arguments;
  const int columns = 1 << column_shift, slices = kThreads >> column_shift;
  const uint32_t row = blockIdx.x / by_blocks_in_row, index = row % by_count;
  const int64_t group = row / by_count;
  const int64_t column =
      (int64_t{blockIdx.x % by_blocks_in_row} << column_shift) + (threadIdx.x & (columns - 1));
  const int slice = threadIdx.x >> column_shift;
  const Real* next = static_cast<const Real*>(sums.partial[index]) +
                     (group * sums.parts + slice) * sums.width + column;
  const int64_t step = slices * sums.width;
  wait_for_previous_launch();

  Real sum = 0;
#pragma unroll 1
  for (int left = column < sums.width ? sums.parts - slice : 0; left > 0;
       left -= kLoadsInFlight * slices) {
    Real loaded[kLoadsInFlight], batch = 0;
    unrolled<kLoadsInFlight>([&](int i) {
      loaded[i] = i * slices < left ? *next : 0;
      next += step;
    });
    unrolled<kLoadsInFlight>([&](int i) { batch += loaded[i]; });
    sum += batch;
  }
  of_thread[threadIdx.x] = sum;
  sync_block();
  if (slice > 0 || column >= sums.width) return;
#pragma unroll 8
  for (int other = 1; other < slices; ++other) sum += of_thread[other * columns + threadIdx.x];
  static_cast<Real*>(sums.total[index])[group * sums.width + column] = sum;
}

}  // namespace

void sum_parts(const PartialSums& sums, Stream stream) {
  if (sums.count == 0) return;
  int slices = 1;
  while (slices < kMaxSlices && slices * kLoadsInFlight < sums.parts) slices *= 2;
  while (slices < kMaxPartialSlices && 4 * slices * kLoadsInFlight < sums.parts) slices *= 2;
  const int columns = kThreads / slices;
  const int64_t blocks_in_row = ceil_div<int64_t>(sums.width, columns);
  const Arguments arguments{sums, std::countr_zero<uint32_t>(columns), Divisor(blocks_in_row),
                            Divisor(sums.count)};
  const void* kernel = sums.dtype == Dtype::kFloat64
                           ? kAddress<PartialSums, jaxnorm_sum_parts<double>>
                           : kAddress<PartialSums, jaxnorm_sum_parts<float>>;
  launch(
      kernel,
      {.blocks = blocks_in_row * sums.groups * sums.count, .threads = kThreads, .overlaps = true},
      &arguments, stream);
}

}  // namespace jaxnorm::gpu
