// The device's half of cuda/tuning/read_ahead.h.
#pragma once

#include "cuda/core/vendor.cuh"
#include "cuda/tuning/read_ahead.h"

namespace jaxnorm::gpu {

// One thread of each block calls it.
JAXNORM_DEVICE void ask_for(const ReadAhead& ahead) {
  if (blockIdx.x >= ahead.pieces) return;
  prefetch_run(ahead.start + uint64_t{blockIdx.x} * ahead.piece_bytes, ahead.piece_bytes);
}

}  // namespace jaxnorm::gpu
