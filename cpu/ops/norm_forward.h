// Layer norm and RMS norm, forward, of whatever an operation loads.
#pragma once

#include "common/norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"
#include "cpu/ops/quantizer.h"
#include "cpu/ops/tile_moments.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// `load(tile)` gives a tile of the current row.
template <typename Real>
void normalize(auto& walk, const NormForward& norm, auto&& load) {
  Columns<Real> scales(walk, norm.affine.scale, 1), biases(walk, norm.affine.bias);
  const Real offset = norm.affine.scale ? norm.affine.scale_offset : 0, epsilon = norm.epsilon;
  Derived<Real> unrounded;

  while (walk.next_row()) {
    Moments<Real> moments;
    const auto of_tile = [&](Tile tile) {
      return tile_moments(load(tile), tile.size, norm.centered);
    };
    if (!walk.reduce(moments, of_tile)) continue;
    const Real mean = moments.mean, rstd = moments.rstd(epsilon);
    walk.write_number(norm.stats.mean, mean);
    walk.write_number(norm.stats.correction, moments.correction);
    walk.write_number(norm.stats.rstd, rstd);
    walk.write_number(norm.variance, moments.variance());

    const Standardizer<Real> standardize(mean, moments.correction, rstd);
    // Hands `consume` the function from a place to y.
    const auto with_y = [&](Tile tile, auto consume) {
      const Real *x = load(tile), *scale = scales(tile), *bias = biases(tile);
      Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
        consume([=](auto at) {
          return function.value(standardize(at(x)) * (at(scale) + offset) + at(bias));
        });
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
