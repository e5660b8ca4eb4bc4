// The epilogue of a quantised result.
#pragma once

#include "common/norm.h"
#include "common/rounding.h"
#include "cuda/core/pack.cuh"
#include "cuda/rows/interface.cuh"

namespace jaxnorm::gpu {

// A row's own scale is the operation's summary number kSummary.
template <int kSummary, FullRows Rows>
class Quantizer {
  using Fragment = typename Rows::Fragment;
  using Real = typename Rows::Real;
  static constexpr int kPacks = Fragment::kSize / kPackSize;

 public:
  JAXNORM_DEVICE Quantizer(const Rows& rows, const NormForward& norm)
      : quantization_(norm.quantization),
        given_scale_(
            quantization_.given_scale ? rows.template number<float>(quantization_.given_scale) : 0),
        stores_scale_(pin(quantization_.row_scale && rows.rank_in_row() == 0 ? 1 : 0)) {}

  JAXNORM_DEVICE void operator()(Rows& rows, Fragment& y) const {
    const Quantization& q = quantization_;
    float scale = given_scale_;
    if (!q.given_scale) {
      Magnitude<Real> largest;
      if (!rows.template reduce<kSummary>(largest, [&] { return cluster_magnitude(rows, y); }))
        return;
      scale = q.scale_for(largest.value);
      if (stores_scale_ && rows.has_row())
        store_global(q.row_scale.as<float>() + rows.row(), scale);
    }
    if (!q.values) return;

    Real inverse = Math<Real>::reciprocal(scale);
    // Multiplying needs no clipping if the row's own scale and symmetric bounds keep it in range.
    rarely(q.divides() || q.lowest > -q.highest, [&] {
      divide(y, scale, inverse);
      inverse = 1;
    });
    float steps[Fragment::kSize];
    unrolled<Fragment::kSize>([&](int i) { steps[i] = sticky_float(y[i] * inverse); });
    uint32_t words[2 * kPacks];
    const auto convert = [&]<typename T>(T) {
      unrolled<2 * kPacks>([&](int w) { words[w] = T::narrow(steps + 4 * w); });
    };
    const Dtype dtype = q.values.dtype;
    dtype == Dtype::kInt8         ? convert(Int8{})
    : dtype == Dtype::kFloat8E4m3 ? convert(Float8E4m3{})
                                  : convert(Float8E5m2{});
    rows.write_bytes(q.values, words);
  }

 private:
  // A Newton step makes the quotient exact wherever it can be. Clipping first keeps y finite for
  // it.
  JAXNORM_DEVICE void divide(Fragment& y, Real scale, Real inverse) const {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    const Quantization& q = quantization_;
    const Real lowest = q.lowest * scale, highest = q.highest * scale;
    unrolled<Fragment::kSize>([&](int i) {
      const Real clipped = min_or_nan(max_or_nan(y[i], lowest), highest),
                 estimate = clipped * inverse;
      y[i] = bits_as<Real>(bits_as<Bits>(fma(fma(-estimate, scale, clipped), inverse, estimate)) |
                           q.tie_bit());
    });
  }

  JAXNORM_DEVICE static Magnitude<Real> cluster_magnitude(Rows& rows, Fragment& y) {
    rows.fill_overhang(y, 0);
    Real largest = 0;
    unrolled<kPacks>([&](int p) {
      Real in_pack = abs(y.pack(p)[0]);
      unrolled<kPackSize - 1>([&](int e) { in_pack = max_or_nan(in_pack, abs(y.pack(p)[e + 1])); });
      largest = max_or_nan(largest, rows.if_live(p * kPackSize, in_pack));
    });
    return rows.reduce_cluster(Magnitude<Real>{rows.team().max(largest)});
  }

  const Quantization& quantization_;
  float given_scale_;
  int stores_scale_;
};

}  // namespace jaxnorm::gpu
