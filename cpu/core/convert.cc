#include "cpu/core/convert.h"

namespace jaxnorm::cpu::JAXNORM_ISA {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Beside<uint16_t>;

// GCC 12 converts between lane widths in halves, so the wide builds name the instruction.
JAXNORM_INLINE Words zero_extend(Halves halves) {
#if defined(__AVX512F__)
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(halves)));
#elif defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

struct Bfloat16 {
  JAXNORM_INLINE static Floats widen(Halves halves) {
    return bits_as<Floats>(zero_extend(halves) << 16);
  }

  JAXNORM_INLINE static Halves narrow(Floats values) {
    const auto bits = bits_as<Words>(values);
    const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    return __builtin_convertvector(rounded >> 16, Halves);
  }
};

struct Float16 {
  JAXNORM_INLINE static Floats widen(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(bits_as<__m128i>(halves));
#else
    // Forms no float32 subnormal: XLA's threads flush them to zero.
    const Words bits = zero_extend(halves), size = bits & 0x7fff;
    const Words normal = (size << 13) + (size >= 0x7c00 ? splat(224u << 23) : splat(112u << 23));
    const Floats tiny = __builtin_convertvector(bits_as<Vector<int32_t> >(size), Floats) * 0x1p-24f;
    return bits_as<Floats>((size < 0x400 ? bits_as<Words>(tiny) : normal) | (bits & 0x8000) << 16);
#endif
  }

  JAXNORM_INLINE static Halves narrow(Floats values) {
#if defined(__AVX512F__)
    return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    return bits_as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    const Words bits = bits_as<Words>(values), size = bits & 0x7fffffff;
    // At 0.5, float32's last bit is worth float16's subnormal step, so the addition rounds.
    const Words tiny = bits_as<Words>(bits_as<Floats>(size) + 0.5f) - bits_as<uint32_t>(0.5f);
    const Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words half = size < bits_as<uint32_t>(0x1p-14f) ? tiny : normal;
    half = size >= bits_as<uint32_t>(65536.0f) ? splat(0x7c00u) : half;
    half = values == values ? half : splat(0x7e00u);
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
#endif
  }
};

template <typename Format>
void widen_as(const uint16_t* source, int count, float* target) {
  const auto step = [&](int index, int lanes) {
    Halves halves{};
    __builtin_memcpy(&halves, source + index, lanes * sizeof(uint16_t));
    const Floats values = Format::widen(halves);
    __builtin_memcpy(target + index, &values, sizeof values);
  };
  int index = 0;
  for (; index + kLanes<float> <= count; index += kLanes<float>) step(index, kLanes<float>);
  if (index < count) step(index, count - index);
}

template <typename Format>
void narrow_as(const float* source, int count, uint16_t* target) {
  const auto step = [&](int index, int lanes) {
    Floats values;
    __builtin_memcpy(&values, source + index, sizeof values);
    const Halves halves = Format::narrow(values);
    __builtin_memcpy(target + index, &halves, lanes * sizeof(uint16_t));
  };
  int index = 0;
  for (; index + kLanes<float> <= count; index += kLanes<float>) step(index, kLanes<float>);
  if (index < count) step(index, count - index);
}

}  // namespace

void widen(Dtype dtype, const void* source, int count, float* target) {
  const auto convert = dtype == Dtype::kBfloat16 ? widen_as<Bfloat16> : widen_as<Float16>;
  convert(static_cast<const uint16_t*>(source), count, target);
}

void narrow(Dtype dtype, const float* source, int count, void* target) {
  const auto convert = dtype == Dtype::kBfloat16 ? narrow_as<Bfloat16> : narrow_as<Float16>;
  convert(source, count, static_cast<uint16_t*>(target));
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
