// Rotates the pairs of a row, which is one tile.
#pragma once

#include "common/rms_fusions.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/interface.cuh"
#include "cuda/rows/traits.h"

namespace jaxnorm::gpu {

// No row needs tiles, but that kind is float64's only one.
template <typename Types>
constexpr RowTraits rotating_traits(int resident_threads) {
  return {.types = Types::kClass,
          .max_packs = max_packs<Types>(2, 1),
          .tiled_packs = Types::kClass == TypeClass::kFloat64,
          .resident_threads = Types::kUniform ? resident_threads : kMaxBlockThreads,
          .permutes = true};
}

template <FullRows Rows>
class Rotator {
  using Fragment = typename Rows::Fragment;

 public:
  JAXNORM_DEVICE Rotator(const Rows& rows, const Rotation& rotation, ColumnParameter cos,
                         ColumnParameter sin)
      : rotation_(rotation), cos_(rows.columns(cos)), sin_(rows.columns(sin)) {}

  // From here on, `rotated` first multiplies by `scale`, which then needs no registers.
  JAXNORM_DEVICE void take_in(const Rows& rows, const Fragment& scale) {
    cos_ = cos_.times(scale);
    sin_ = sin_.times(partners(rows, scale));
  }

  // Outside the row, zeros stay zeros.
  JAXNORM_DEVICE Fragment rotated(const Rows& rows, Fragment z) const {
    const Fragment partner = partners(rows, z);
    unrolled<Fragment::kSize>([&](int i) { z[i] = fma(partner[i], sin_[i], z[i] * cos_[i]); });
    return z;
  }

  JAXNORM_DEVICE Fragment transposed(const Rows& rows, Fragment dy) const {
    const Fragment partner = partners(rows, dy.times(sin_));
    unrolled<Fragment::kSize>([&](int i) { dy[i] = fma(dy[i], cos_[i], partner[i]); });
    return dy;
  }

 private:
  // Beyond the pairs, the partner is another column of the row, and its sine is 0.
  JAXNORM_DEVICE static bool exchanges(int pairs, int width) {
    return (pairs & (pairs - 1)) == 0 && (pairs | width) % kPackSize == 0 &&
           width <= kWarpSize * Fragment::kSize;
  }

  JAXNORM_DEVICE Fragment partners(const Rows& rows, const Fragment& values) const {
    const int pairs = rotation_.pairs, width = rows.layout().width;
    if (rotation_.interleaved && width % 2 == 0) {  // No pair straddles two packs.
      Fragment swapped;
      unrolled<Fragment::kSize>([&](int i) { swapped[i] = values[i ^ 1]; });
      return swapped;
    }
    if (!rotation_.interleaved && exchanges(pairs, width)) return rows.exchanged(values, pairs);
    return rows.permuted(values, (width | pairs) % kPackSize == 0, [&](int column) {
      if (static_cast<unsigned>(column) >= 2 * pairs) return column;
      if (rotation_.interleaved) return column ^ 1;
      return column < pairs ? column + pairs : column - pairs;
    });
  }

  const Rotation& rotation_;
  Fragment cos_, sin_;
};

}  // namespace jaxnorm::gpu
