// Runs of Philox's output.
#pragma once

#include "cpu/core/simd.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

inline constexpr int kDrawsAtOnce = 2 * kLanes<uint64_t>;

// The 128 bits of each counter from `first` on. `key` is Philox's key, then the counter's upper
// half. `count` is rounded up to a multiple of kDrawsAtOnce.
void draw_bits(const uint32_t (&key)[4], uint64_t first, int count, uint16_t* bits);

}  // namespace jaxnorm::cpu::JAXNORM_ISA
