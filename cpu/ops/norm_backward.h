// Layer norm and RMS norm, backward, into whatever an operation emits.
#pragma once

#include "common/norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// `emit(tile, dx)` must call `dx(place)` once for each place: that also adds to the column sums.
// Unless it `emits`, those sums are all that counts.
template <typename Real>
void pull_back_norm(auto& walk, const NormBackward& norm, bool emits, auto emit) {
  using Sums = NormGradientSums<Real>;
  Input<Real> input(norm.x), cotangent(norm.dy);
  Columns<Real> scales(walk, norm.affine.scale, 1), biases(walk, norm.affine.bias);
  const Real offset = norm.affine.scale ? norm.affine.scale_offset : 0;
  const Real per_column = 1 / static_cast<Real>(norm.layout.width);
  Derived<Real> pulled_back;

  while (walk.next_row()) {
    const Real rstd = walk.number(norm.stats.rstd);
    const Standardizer<Real> normalize(walk.number(norm.stats.mean),
                                       walk.number(norm.stats.correction), rstd);
    // The cotangent before the activation.
    const auto dz_of = [&](Tile tile) -> const Real* {
      if (norm.affine.activation == Activation::kNone) return cotangent(tile);
      return pulled_back(tile, [&](Real* dz) {
        const Real *x = input(tile), *dy = cotangent(tile), *scale = scales(tile),
                   *bias = biases(tile);
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          for_vectors<Real>(tile.size, [=](auto at) {
            const auto z = normalize(at(x)) * (at(scale) + offset) + at(bias);
            at.store(dz, function.pull_back(z, at(dy)));
          });
        });
      });
    };

    Sums sums;
    const auto of_tile = [&](Tile tile) {
      const Real *x = input(tile), *dz = dz_of(tile), *scale = scales(tile);
      const auto both = sum_two<Real>(tile.size, [=](auto at, auto& plain, auto& weighted) {
        const auto g = at(dz) * (at(scale) + offset);
        plain += g;
        weighted += g * at.inside(normalize(at(x)));
      });
      return Sums{norm.centered ? both.first : 0, both.second};
    };
    if (emits && !walk.reduce(sums, of_tile)) continue;
    GradientCoefficients<Real> of_dx(sums, rstd, per_column);
    of_dx.add_stats_cotangents(norm, walk.row(), rstd, per_column);

    walk.for_tiles([&](Tile tile) {
      const Real *x = input(tile), *dz = dz_of(tile), *scale = scales(tile);
      Real* const dscale = walk.sums(NormBackward::kDscale, tile);
      Real* const dbias = walk.sums(NormBackward::kDbias, tile);
      emit(tile, [=](auto at) {
        const auto normalized = normalize(at(x)), d = at(dz);
        const auto g = d * (at(scale) + offset);
        if (dscale) at.add_to(dscale, d * normalized);
        if (dbias) at.add_to(dbias, d);
        return normalized * of_dx.slope + (g * rstd + of_dx.shift);
      });
    });
  }
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
