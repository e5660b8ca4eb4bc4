#include "cpu/core/random.h"

#include <utility>

#include "common/philox.h"

namespace jaxnorm::cpu::JAXNORM_ISA {
namespace {

// A word of each draw, in the low half of a 64-bit lane. The multiplier ignores the high half, so
// nothing ever clears it.
using Lanes = Vector<uint64_t>;
constexpr int kCount = kLanes<uint64_t>;

JAXNORM_INLINE Lanes multiply_low_halves(Lanes lanes, uint64_t factor) {
#if defined(__AVX512F__)
  return Lanes(_mm512_maskz_mul_epu32(0xff, __m512i(lanes), __m512i(splat(factor))));
#elif defined(__AVX2__)
  return Lanes(_mm256_mul_epu32(__m256i(lanes), __m256i(splat(factor))));
#elif defined(__x86_64__)
  return Lanes(_mm_mul_epu32(__m128i(lanes), __m128i(splat(factor))));
#else
  return (lanes & 0xffffffff) * factor;
#endif
}

// Two vectors, which hide each other's latency.
struct Words {
  Lanes a, b;

  friend Words operator^(Words x, Words y) { return {x.a ^ y.a, x.b ^ y.b}; }
  friend Words operator^(Words x, uint32_t key) { return {x.a ^ key, x.b ^ key}; }
};

template <int kFrom, int... kIndex>
JAXNORM_INLINE Lanes interleave(Lanes x, Lanes y, std::integer_sequence<int, kIndex...>) {
  return __builtin_shufflevector(x, y, (kFrom + kIndex / 2 + kIndex % 2 * kCount)...);
}

JAXNORM_INLINE void store_draws(Lanes w0, Lanes w1, Lanes w2, Lanes w3, uint16_t* bits) {
  constexpr auto kLaneNumbers = std::make_integer_sequence<int, kCount>{};
  const Lanes low = (w0 & 0xffffffff) | w1 << 32, high = (w2 & 0xffffffff) | w3 << 32;
  const Lanes first = interleave<0>(low, high, kLaneNumbers);
  const Lanes second = interleave<kCount / 2>(low, high, kLaneNumbers);
  memcpy(bits, &first, sizeof first);
  memcpy(bits + kLanes<uint16_t>, &second, sizeof second);
}

}  // namespace

__attribute__((flatten)) void draw_bits(const uint32_t (&key)[4], uint64_t first, int count,
                                        uint16_t* bits) {
  const Lanes upper[] = {splat<uint64_t>(key[2]), splat<uint64_t>(key[3])};
  const uint32_t key0 = key[0], key1 = key[1];
  Lanes counters = Lanes(lane_numbers<double>()) + first;
  for (int done = 0; done < count; done += kDrawsAtOnce, counters += kDrawsAtOnce) {
    const Lanes later = counters + kCount;
    Words w[] = {{counters, later},
                 {counters >> 32, later >> 32},
                 {upper[0], upper[0]},
                 {upper[1], upper[1]}};
    philox(w, key0, key1, [](Words words, uint32_t factor) {
      const Words product{multiply_low_halves(words.a, factor),
                          multiply_low_halves(words.b, factor)};
      return Product<Words>{{product.a >> 32, product.b >> 32}, product};
    });
    store_draws(w[0].a, w[1].a, w[2].a, w[3].a, bits + done * 8);
    store_draws(w[0].b, w[1].b, w[2].b, w[3].b, bits + (done + kCount) * 8);
  }
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
