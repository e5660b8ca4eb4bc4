// Runs of values, between the arithmetic's type and narrower ones.
#pragma once

#include "common/buffer.h"
#include "cpu/core/simd.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// The arithmetic's side has room for `count` rounded up to whole vectors.
void widen(Dtype dtype, const void* source, int count, float* target);
// To nearest, ties to even. Values for a quantised type are within its range, or NaN.
void narrow(Dtype dtype, const float* source, int count, void* target);
void narrow(Dtype dtype, const double* source, int count, void* target);

// Leaves the values that an array of `dtype` would hold.
void round_to(Dtype dtype, float* values, int count);
JAXNORM_INLINE void round_to(Dtype, double*, int) {}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
