// RMS norm, residual and RMS norm, backward.
#include "common/rms_fusions.h"
#include "cpu/ops/norm_backward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 4>& walk, const SandwichBackward& fused) {
  Input<Real> xs(fused.inner.x), totals(fused.outer.x), dys(fused.outer.dy), dtotals(fused.dtotal);
  Scales<Real> inner_scales(walk, fused.inner.affine), outer_scales(walk, fused.outer.affine);
  Derived<Real> met;
  const auto load_outer = [&](Tile tile) { return NormTile<Real>{totals(tile), dys(tile)}; };

  while (walk.next_row()) {
    RowGradient<Real, 0, SandwichBackward::kOuterSums> outer(walk, fused.outer, outer_scales);
    RowGradient<Real, 1, SandwichBackward::kInnerSums> inner(walk, fused.inner, inner_scales);
    if (!outer.reduce(walk, load_outer)) continue;
    // The total's two cotangents. A row of several tiles computes them in both of its passes.
    const auto both = [&](Tile tile, bool adds_sums) {
      return [dx = outer.dx(walk, tile, load_outer(tile), adds_sums),
              dtotal = dtotals(tile)](auto at) { return dx(at) + at(dtotal); };
    };
    const auto load_inner = [&](Tile tile) {
      const Real* dz = met(tile, [&](Real* values) {
        for_vectors<Real>(tile.size,
                          [=, d = both(tile, false)](auto at) { at.store(values, d(at)); });
      });
      return NormTile<Real>{xs(tile), dz};
    };
    if (!inner.reduce(walk, load_inner)) continue;
    walk.for_tiles([&](Tile tile) {
      walk.write(fused.outer.dx, tile, both(tile, true));
      walk.write(fused.inner.dx, tile, inner.dx(walk, tile, load_inner(tile)));
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const SandwichBackward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.outer.x, fused.outer.dy, fused.inner.x, fused.dtotal};
  const auto sums = fused.sums();
  const RowJob job{.layout = fused.inner.layout,
                   .arithmetic = arithmetic_type(fused.inner.x.dtype),
                   .inputs = inputs,
                   .sums = sums,
                   .summaries = 2};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
