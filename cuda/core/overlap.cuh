// Programmatic dependent launch (sm_90 and later), between the launches of one call. A launch that
// `overlaps` (device.h) sets itself up while the one before it ends.
#pragma once

#include "common/portable.h"

namespace jaxnorm::gpu {

// Before the first access to anything that the previous launch writes. In a launch that does not
// overlap, it returns at once.
JAXNORM_DEVICE void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next launch starts once every block has called this or ended.
JAXNORM_DEVICE void let_next_launch_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace jaxnorm::gpu
