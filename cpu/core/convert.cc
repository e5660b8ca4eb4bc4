#include "cpu/core/convert.h"

#include "common/rounding.h"

namespace jaxnorm::cpu::JAXNORM_ISA {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = Beside<uint16_t>;
using Bytes = Beside<uint8_t>;

// Each word is below 256.
JAXNORM_INLINE Bytes to_bytes(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC 12 would move them one by one.
  const __m256i all = __m256i(words);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  return bits_as<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#else
  return __builtin_convertvector(words, Bytes);
#endif
}

template <typename Format>
struct Quantized {
  JAXNORM_INLINE static Bytes narrow(Floats values) {
    return to_bytes(Format::template bits_of<Words>(values));
  }
};

struct Bfloat16 {
  JAXNORM_INLINE static Floats widen(Halves halves) {
    return bits_as<Floats>(Words(zero_extend<float>(halves)) << 16);
  }

  JAXNORM_INLINE static Halves narrow(Floats values) {
    return __builtin_convertvector(bfloat16_bits<Words>(values), Halves);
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
    const Words bits = Words(zero_extend<float>(halves)), size = bits & 0x7fff;
    const Words normal = (size << 13) + (size >= 0x7c00 ? splat(224u << 23) : splat(112u << 23));
    const Floats tiny = __builtin_convertvector(bits_as<Vector<int32_t>>(size), Floats) * 0x1p-24f;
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
    Words half = round_magnitude<10, -14, Floats>(size);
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
void narrow_as(const float* source, int count, void* target) {
  const auto step = [&](int index, int lanes) {
    Floats values;
    __builtin_memcpy(&values, source + index, sizeof values);
    const auto narrow = Format::narrow(values);
    __builtin_memcpy(static_cast<char*>(target) + index * sizeof narrow[0], &narrow,
                     lanes * sizeof narrow[0]);
  };
  int index = 0;
  for (; index + kLanes<float> <= count; index += kLanes<float>) step(index, kLanes<float>);
  if (index < count) step(index, count - index);
}

template <typename Format>
void round_as(float* values, int count) {
  for (int index = 0; index < count; index += kLanes<float>) {
    Floats vector;
    __builtin_memcpy(&vector, values + index, sizeof vector);
    vector = Format::widen(Format::narrow(vector));
    __builtin_memcpy(values + index, &vector, sizeof vector);
  }
}

}  // namespace

void widen(Dtype dtype, const void* source, int count, float* target) {
  const auto convert = dtype == Dtype::kBfloat16 ? widen_as<Bfloat16> : widen_as<Float16>;
  convert(static_cast<const uint16_t*>(source), count, target);
}

void narrow(Dtype dtype, const float* source, int count, void* target) {
  switch (dtype) {
    case Dtype::kBfloat16:
      return narrow_as<Bfloat16>(source, count, target);
    case Dtype::kFloat16:
      return narrow_as<Float16>(source, count, target);
    case Dtype::kFloat8E4m3:
      return narrow_as<Quantized<Float8E4m3Format>>(source, count, target);
    case Dtype::kFloat8E5m2:
      return narrow_as<Quantized<Float8E5m2Format>>(source, count, target);
    default:
      return narrow_as<Quantized<Int8Format>>(source, count, target);
  }
}

void narrow(Dtype dtype, const double* source, int count, void* target) {
  constexpr int kRun = 256;
  float run[kRun] = {};
  for (int first = 0; first < count; first += kRun) {
    const int size = lesser(kRun, count - first);
    for (int i = 0; i < size; ++i) run[i] = sticky_float(source[first + i]);
    narrow(dtype, run, size, static_cast<char*>(target) + first * size_of(dtype));
  }
}

void round_to(Dtype dtype, float* values, int count) {
  if (dtype == Dtype::kBfloat16) round_as<Bfloat16>(values, count);
  if (dtype == Dtype::kFloat16) round_as<Float16>(values, count);
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
