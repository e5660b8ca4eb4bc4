// The host's view of a GPU: its limits, and checked launches.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

using Stream = struct VendorsStream*;

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

template <typename Argument>
const void* address_of(void (*kernel)(Argument)) {
  return reinterpret_cast<const void*>(kernel);
}

// Those of the device that XLA made current.
DeviceLimits current_limits();

// How many blocks of this shape the current device runs at once.
int resident_blocks(const void* kernel, const LaunchShape& shape);

// Launches a kernel that takes one argument. Throws if the launch fails.
void launch(const void* kernel, const LaunchShape& shape, const void* argument, Stream stream);

// Why this library cannot run on the device; empty if it can.
std::string why_unusable(int device);

}  // namespace jaxnorm::gpu
