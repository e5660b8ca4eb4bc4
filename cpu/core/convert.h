// Runs of 16-bit floats, to float32 and back.
#pragma once

#include "common/buffer.h"
#include "cpu/core/simd.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// The float32 side has room for `count` rounded up to whole vectors.
void widen(Dtype dtype, const void* source, int count, float* target);
// To nearest, ties to even.
void narrow(Dtype dtype, const float* source, int count, void* target);

}  // namespace jaxnorm::cpu::JAXNORM_ISA
