// Rotates the pairs of a row, which is one tile.
#pragma once

#include "common/rms_fusions.h"
#include "cpu/engine/inputs.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
class Rotator {
  // A vector of partners is read from both sides of the row, and its lanes then choose.
  static constexpr int kMargin = Rotation::kWidestRow / 2;
  static_assert(Rotation::kWidestRow <= kTileWidth);

 public:
  Rotator(const auto& walk, const Rotation& rotation)
      : rotation_(rotation), cos_(walk, rotation.cos), sin_(walk, rotation.sin) {}

  // These go from one function of a place to another. The first hands it to `consume`.
  void rotate(Tile tile, auto z, auto consume) {
    const auto with = [&, cos = cos_(tile), sin = sin_(tile)](auto own, auto partner) {
      consume([=](auto at) { return own(at) * at(cos) + partner(at) * at(sin); });
    };
    const int half = rotation_.pairs;
    if (rotation_.interleaved || half % kLanes<Real>)
      return with([z = row()](auto at) { return at(z); }, partners(tile, z));
    // Whole vectors are partners, and computing each twice is quicker than storing it.
    with(z, [=](auto at) {
      const Place<Real, true> other{at.index < half ? at.index + half : at.index - half};
      return at.index < 2 * half ? z(other) : Vector<Real>{};
    });
  }

  auto transposed(Tile tile, auto dy) {
    const auto partner =
        partners(tile, [=, sin = sin_(tile)](auto at) { return dy(at) * at(sin); });
    return [=, cos = cos_(tile)](auto at) { return dy(at) * at(cos) + partner(at); };
  }

 private:
  Real* row() { return padded_ + kMargin; }

  // Leaves the values in `row()`. Beyond the pairs, a partner is 0.
  auto partners(Tile tile, auto value) {
    Real* const values = row();
    for_vectors<Real>(tile.size, [=](auto at) { at.store(values, value(at)); });
    const int end = 2 * rotation_.pairs, second_bit = rotation_.interleaved;
    const int distance = second_bit ? 1 : end / 2, firsts_end = second_bit ? end : end / 2;
    return [=](auto at) -> Vector<Real> {
      const auto columns = lane_numbers<Real>() + at.index;
      const auto is_first = (columns < firsts_end) & ((columns & second_bit) == 0);
      return is_first ? at(values + distance) : columns < end ? at(values - distance) : 0;
    };
  }

  const Rotation& rotation_;
  Columns<Real> cos_, sin_;
  alignas(64) Real padded_[Rotation::kWidestRow + 2 * kMargin];
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
