// The epilogue of a quantised result.
#pragma once

#include "common/quantize.h"
#include "cpu/engine/row_walk.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
Magnitude<Real> tile_magnitude(const Real* y, int size) {
  // As integers, magnitudes keep their order and NaN is the largest.
  using Bits = Vector<LaneInt<Real>>;
  const auto larger = [](auto a, auto b) { return a < b ? b : a; };
  const Bits magnitude = ~Bits(splat<Real>(-0.0));
  const Bits largest = reduce_vectors<Real>(
      size, Bits{}, [=](auto at, Bits& most) { most = larger(most, Bits(at(y)) & magnitude); },
      larger);
  return {bits_as<Real>(reduce_lanes(largest, larger))};
}

// `y_of(tile)` gives the unrounded result. A row's own scale is the operation's summary kSummary.
template <typename Real, int kSummary>
void write_quantized(auto& walk, const Quantization& q, auto y_of) {
  float scale;
  if (q.given_scale) {
    scale = q.given_scale.as<float>()[walk.offset_in(q.given_scale)];
  } else {
    Magnitude<Real> largest;
    const auto of_tile = [&](Tile tile) { return tile_magnitude<Real>(y_of(tile), tile.size); };
    if (!walk.template reduce<kSummary>(largest, of_tile)) return;
    scale = q.scale_for(largest.value);
    walk.write_number(q.row_scale, scale);
  }
  if (!q.values) return;
  using Bits = Vector<LaneInt<Real>>;
  const Real divisor = scale, inverse = 1 / divisor;
  const Vector<Real> lowest = splat<Real>(q.lowest), highest = splat<Real>(q.highest);
  const bool divides = q.divides();
  const int tie_bit = q.tie_bit();
  walk.for_tiles([&](Tile tile) {
    walk.write(q.values, tile, [=, y = y_of(tile)](auto at) {
      Vector<Real> steps = divides ? at(y) / divisor : at(y) * inverse;
      steps = lowest > steps ? lowest : steps;  // In this order, NaN stays.
      return Vector<Real>(Bits(highest < steps ? highest : steps) | tie_bit);
    });
  });
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
