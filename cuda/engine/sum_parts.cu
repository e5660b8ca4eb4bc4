#include "cuda/engine/sum_parts.h"

#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {
namespace {

constexpr int kThreads = 512;
// The parts are in L2 and few, so the time is latency: a thread keeps this many loads in flight,
constexpr int kLoadsInFlight = 8;
// and a column is shared among up to this many threads, which still read whole sectors.
constexpr int kMaxSlices = 64;
// Thousands of parts need more threads than that, at the price of sectors read in part.
constexpr int kMaxNarrowSlices = 256;

struct Arguments {
  PartialSums sums;
  int columns;  // In a block.
  uint32_t blocks_in_row;
};

template <typename Real>
JAXNORM_KERNEL(kThreads, 1)
jaxnorm_sum_parts(JAXNORM_ARGUMENT Arguments arguments) {
  __shared__ Real of_thread[kThreads];
  const PartialSums& sums = arguments.sums;
  const int columns = arguments.columns, slices = kThreads / columns;
  const uint32_t row = blockIdx.x / arguments.blocks_in_row;
  const int index = row % sums.count;
  const int64_t group = row / sums.count;
  const int64_t column =
      int64_t{blockIdx.x % arguments.blocks_in_row} * columns + threadIdx.x % columns;
  const Real* partial =
      static_cast<const Real*>(sums.partial[index]) + group * sums.parts * sums.width + column;

  Real sum = 0;
  for (int64_t first = threadIdx.x / columns; first < sums.parts && column < sums.width;
       first += kLoadsInFlight * slices) {
    Real loaded[kLoadsInFlight], batch = 0;
    unrolled<kLoadsInFlight>([&](int i) {
      const int64_t part = first + i * slices;
      loaded[i] = part < sums.parts ? partial[part * sums.width] : 0;
    });
    unrolled<kLoadsInFlight>([&](int i) { batch += loaded[i]; });
    sum += batch;
  }
  of_thread[threadIdx.x] = sum;
  sync_block();
  if (threadIdx.x >= columns || column >= sums.width) return;
#pragma unroll 8
  for (int slice = 1; slice < slices; ++slice) sum += of_thread[slice * columns + threadIdx.x];
  static_cast<Real*>(sums.total[index])[group * sums.width + column] = sum;
}

}  // namespace

void sum_parts(const PartialSums& sums, Stream stream) {
  int slices = 1;
  while (slices < kMaxSlices && slices * kLoadsInFlight < sums.parts) slices *= 2;
  while (slices < kMaxNarrowSlices && 4 * slices * kLoadsInFlight < sums.parts) slices *= 2;
  const int columns = kThreads / slices;
  const int64_t blocks_in_row = ceil_div<int64_t>(sums.width, columns);
  const Arguments arguments{sums, columns, static_cast<uint32_t>(blocks_in_row)};
  const auto kernel =
      sums.dtype == Dtype::kFloat64 ? jaxnorm_sum_parts<double> : jaxnorm_sum_parts<float>;
  launch(address_of(kernel),
         {.blocks = blocks_in_row * sums.groups * sums.count, .threads = kThreads}, &arguments,
         stream);
}

}  // namespace jaxnorm::gpu
