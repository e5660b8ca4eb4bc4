// Layer norm and RMS norm, backward, into whatever an operation emits.
#pragma once

#include "common/norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"
#include "cpu/ops/scales.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// A tile of what a norm normalises, and of the cotangent before its activation.
template <typename Real>
struct NormTile {
  const Real* x;
  const Real* dz;
};

// The gradient of the walk's current row. Its column sums are numbered from kFirstSum.
template <typename Real, int kSummary = 0, int kFirstSum = 0>
class RowGradient {
  using Sums = NormGradientSums<Real>;

 public:
  RowGradient(const auto& walk, const NormBackward& norm, Scales<Real>& scales)
      : norm_(norm),
        scales_(scales),
        rstd_(walk.number(norm.stats.rstd)),
        normalize_(walk.number(norm.stats.mean), walk.number(norm.stats.correction), rstd_) {}

  // The function from a place to the norm's result, without its bias.
  auto scaled(Tile tile, const Real* x) const {
    return [x, normalize = normalize_, scale = scales_(tile)](auto at) {
      return normalize(at(x)) * scale(at);
    };
  }

  // Takes the row's sums, with `load(tile)` giving a NormTile. False if the caller is to skip the
  // row. Without this step, only the column sums are right.
  bool reduce(const auto& walk, auto load) {
    const auto of_tile = [&](Tile tile) {
      const NormTile<Real> in = load(tile);
      const auto both =
          sum_two<Real>(tile.size, [in, normalize = normalize_, scale = scales_(tile)](
                                       auto at, auto& plain, auto& weighted) {
            const auto g = at(in.dz) * scale(at);
            plain += g;
            weighted += g * at.inside(normalize(at(in.x)));
          });
      return Sums{norm_.centered ? both.first : 0, both.second};
    };
    Sums sums;
    if (!walk.template reduce<kSummary>(sums, of_tile)) return false;
    const Real per_column = 1 / static_cast<Real>(norm_.layout.whole_width);
    of_dx_ = {sums, rstd_, per_column};
    of_dx_.add_stats_cotangents(norm_, walk.row(), rstd_, per_column);
    return true;
  }

  // The function from a place to dx. With `adds_sums`, each call also adds to the column sums, so
  // there must be one for each place.
  auto dx(const auto& walk, Tile tile, NormTile<Real> in, bool adds_sums = true) const {
    Real* const dscale = adds_sums ? walk.sums(kFirstSum + NormBackward::kDscale, tile) : nullptr;
    Real* const dbias = adds_sums ? walk.sums(kFirstSum + NormBackward::kDbias, tile) : nullptr;
    return
        [=, normalize = normalize_, scale = scales_(tile), rstd = rstd_, of_dx = of_dx_](auto at) {
          const auto normalized = normalize(at(in.x)), d = at(in.dz);
          const auto g = d * scale(at);
          if (dscale) at.add_to(dscale, d * normalized);
          if (dbias) at.add_to(dbias, d);
          return normalized * of_dx.slope + (g * rstd + of_dx.shift);
        };
  }

 private:
  const NormBackward& norm_;
  Scales<Real>& scales_;
  const Real rstd_;
  const Standardizer<Real> normalize_;
  GradientCoefficients<Real> of_dx_{{}, 0, 0};
};

// The whole walk, for an x and a dy that are in memory. `emit(tile, dx)` must call `dx(place)` once
// for each place. Unless it `emits`, the column sums are all that counts.
template <typename Real>
void pull_back_norm(auto& walk, const NormBackward& norm, bool emits, auto emit) {
  Input<Real> input(norm.x), cotangent(norm.dy);
  Scales<Real> scales(walk, norm.affine);
  Columns<Real> biases(walk, norm.affine.bias);
  Derived<Real> pulled_back;

  while (walk.next_row()) {
    RowGradient<Real> row(walk, norm, scales);
    const auto load = [&](Tile tile) -> NormTile<Real> {
      const Real *x = input(tile), *dy = cotangent(tile);
      if (norm.affine.activation == Activation::kNone) return {x, dy};
      return {x, pulled_back(tile, [&](Real* dz) {
                const Real* bias = biases(tile);
                const auto scaled = row.scaled(tile, x);
                Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
                  for_vectors<Real>(tile.size, [=](auto at) {
                    at.store(dz, function.pull_back(scaled(at) + at(bias), at(dy)));
                  });
                });
              })};
    };
    if (emits && !row.reduce(walk, load)) continue;
    walk.for_tiles([&](Tile tile) { emit(tile, row.dx(walk, tile, load(tile))); });
  }
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
