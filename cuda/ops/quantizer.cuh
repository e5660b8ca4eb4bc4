// The emit of a quantised result.
#pragma once

#include "common/quantize.h"
#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// A row's own scale is the operation's summary number kSummary.
template <int kSummary, typename Walk>
class Quantizer {
  using Held = typename Walk::Held;
  using Real = typename Walk::Real;
  static constexpr int kPacks = Held::kSize / kPackSize;

 public:
  JAXNORM_DEVICE Quantizer(const Walk& walk, const Quantization& quantization)
      : quantization_(quantization),
        given_scale_(
            quantization.given_scale ? walk.template number<float>(quantization.given_scale) : 0),
        stores_scale_(pin(quantization.row_scale && walk.rank_in_row() == 0 ? 1 : 0)) {}

  JAXNORM_DEVICE void emit(Walk& walk, Held& y) const {
    const Quantization& q = quantization_;
    float scale = given_scale_;
    if (!q.given_scale) {
      Magnitude<Real> largest;
      if (!walk.template summarize<kSummary>(largest, [&] { return pooled_magnitude(walk, y); }))
        return;
      scale = q.scale_for(largest.value);
      if (stores_scale_ && walk.has_row())
        store_global(q.row_scale.as<float>() + walk.row(), scale);
    }
    if (!q.values) return;

    const Real inverse = q.nudge() * Math<Real>::reciprocal(scale);
    float steps[Held::kSize];
    unrolled<Held::kSize>([&](int i) { steps[i] = y[i] * inverse; });
    if (q.given_scale || q.lowest > -q.highest) {  // A row's own scale keeps it within ±highest.
      unrolled<Held::kSize>(
          [&](int i) { steps[i] = min_or_nan(max_or_nan(steps[i], q.lowest), q.highest); });
    }
    uint32_t words[2 * kPacks];
    const auto convert = [&]<typename T>(T) {
      unrolled<2 * kPacks>([&](int w) { words[w] = T::narrow(steps + 4 * w); });
    };
    const Dtype dtype = q.values.dtype;
    dtype == Dtype::kInt8         ? convert(Int8{})
    : dtype == Dtype::kFloat8E4m3 ? convert(Float8E4m3{})
                                  : convert(Float8E5m2{});
    walk.write_bytes(q.values, words);
  }

 private:
  JAXNORM_DEVICE static Magnitude<Real> pooled_magnitude(Walk& walk, Held& y) {
    walk.fill_overhang(y, 0);
    Real largest = 0;
    unrolled<kPacks>([&](int p) {
      Real in_pack = abs(y.pack(p)[0]);
      unrolled<kPackSize - 1>([&](int e) { in_pack = max_or_nan(in_pack, abs(y.pack(p)[e + 1])); });
      largest = max_or_nan(largest, walk.if_live(p * kPackSize, in_pack));
    });
    return walk.pool(Magnitude<Real>{walk.team().max(largest)});
  }

  const Quantization& quantization_;
  float given_scale_;
  int stores_scale_;
};

}  // namespace jaxnorm::gpu
