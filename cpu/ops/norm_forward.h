// Layer norm and RMS norm, forward, of whatever an operation loads.
#pragma once

#include <optional>

#include "common/norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"
#include "cpu/ops/quantizer.h"
#include "cpu/ops/scales.h"
#include "cpu/ops/tile_moments.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// Takes and stores the statistics of the current row, of which `load(tile)` gives a tile. They are
// the operation's summary kSummary. Gives nothing if the caller is to skip the row.
template <typename Real, int kSummary = 0>
std::optional<Standardizer<Real>> measure(auto& walk, const NormForward& norm, auto&& load) {
  Moments<Real> moments;
  const auto of_tile = [&](Tile tile) {
    return tile_moments(load(tile), tile.size, norm.centered);
  };
  if (!walk.template reduce<kSummary>(moments, of_tile)) return {};
  const Real rstd = moments.rstd(static_cast<Real>(norm.epsilon));
  walk.write_number(norm.stats.mean, moments.mean);
  walk.write_number(norm.stats.correction, moments.correction);
  walk.write_number(norm.stats.rstd, rstd);
  walk.write_number(norm.variance, moments.variance());
  return Standardizer<Real>(moments.mean, moments.correction, rstd);
}

// The whole walk. `measure_row()` does what `measure` does.
template <typename Real>
void normalize(auto& walk, const NormForward& norm, auto&& load, auto measure_row) {
  Scales<Real> scales(walk, norm.affine);
  Columns<Real> biases(walk, norm.affine.bias);
  Derived<Real> unrounded;

  while (walk.next_row()) {
    const auto measured = measure_row();
    if (!measured) continue;
    const Standardizer<Real> standardize = *measured;
    // Hands `consume` the function from a place to y.
    const auto with_y = [&](Tile tile, auto consume) {
      const Real *x = load(tile), *bias = biases(tile);
      const auto scale = scales(tile);
      Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
        consume([=](auto at) { return function.value(standardize(at(x)) * scale(at) + at(bias)); });
      });
    };
    if (norm.y) {
      walk.for_tiles(
          [&](Tile tile) { with_y(tile, [&](auto y) { walk.write(norm.y, tile, y); }); });
    } else if (norm.quantization) {
      write_quantized<Real, 1>(walk, norm.quantization, [&](Tile tile) {
        return unrounded(tile, [&](Real* values) {
          with_y(tile, [&](auto y) {
            for_vectors<Real>(tile.size, [&](auto at) { at.store(values, y(at)); });
          });
        });
      });
    }
  }
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
