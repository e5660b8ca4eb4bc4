// The host's view of a GPU: its limits, and checked launches.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/tuning/limits.h"

struct CUstream_st;

namespace jaxnorm::gpu {

using Stream = CUstream_st*;

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// Those of the device that XLA made current, under any cap that `cap_limits` set.
DeviceLimits current_limits();

// Makes plans behave as on a smaller card, so that tests can reach them. 0 lifts a cap.
void cap_limits(int shared_bytes_per_block, int cluster_blocks, int resident_blocks);

// How many blocks of this shape the current device runs at once.
int resident_blocks(const void* kernel, const LaunchShape& shape);

// Launches a kernel that takes one argument. Throws if the launch fails.
void launch(const void* kernel, const LaunchShape& shape, const void* argument, Stream stream);

// Why this library cannot run on the device; empty if it can.
std::string why_unusable(int device);

}  // namespace jaxnorm::gpu
