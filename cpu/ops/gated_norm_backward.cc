// RMS norm with a gate before or after it, backward.
#include "common/rms_fusions.h"
#include "cpu/ops/norm_backward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 3>& walk, const GatedNormBackward& fused) {
  const NormBackward& norm = fused.norm;
  const bool is_first = fused.gate.is_first;
  Input<Real> xs(norm.x), dys(norm.dy), gates(fused.gate.values);
  Scales<Real> scales(walk, norm.affine);
  // The gate multiplies x if it is first, and otherwise dy.
  Input<Real>& multiplied = is_first ? xs : dys;
  Derived<Real> products;
  Scratch<Real> opened, slopes;  // Of the gate, for the tile of `products`.
  const auto load = [&](Tile tile) {
    const Real* product = products(tile, [&](Real* values) {
      const Real *gate = gates(tile), *other = multiplied(tile);
      Activations<Math<Real>>::with(fused.gate.activation, [&](auto function) {
        for_vectors<Real>(tile.size, [&](auto at) {
          const Vector<Real> z = at(gate), factor = at(other), value = function.value(z);
          at.store(slopes.values, function.pull_back(z, factor));
          at.store(opened.values, value);
          at.store(values, factor * value);
        });
      });
    });
    return is_first ? NormTile<Real>{product, dys(tile)} : NormTile<Real>{xs(tile), product};
  };

  while (walk.next_row()) {
    RowGradient<Real> row(walk, norm, scales);
    if (!row.reduce(walk, load)) continue;
    walk.for_tiles([&](Tile tile) {
      const NormTile<Real> in = load(tile);
      const auto dx = row.dx(walk, tile, in);
      if (is_first) {
        walk.write(norm.dx, tile, [&](auto at) {
          const Vector<Real> d = dx(at);
          at.store(slopes.values, d * at(slopes.values));
          return d * at(opened.values);
        });
        walk.write(fused.dgate, tile, [&](auto at) { return at(slopes.values); });
      } else {
        walk.write(norm.dx, tile, dx);
        walk.write(fused.dgate, tile,
                   [&, y = row.scaled(tile, in.x)](auto at) { return y(at) * at(slopes.values); });
      }
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const GatedNormBackward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.norm.x, fused.norm.dy, fused.gate.values};
  const RowJob job{.layout = fused.norm.layout,
                   .arithmetic = arithmetic_type(fused.norm.x.dtype),
                   .inputs = inputs,
                   .sums = fused.norm.sums,
                   .summaries = 1};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
