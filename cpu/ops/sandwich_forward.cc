// RMS norm, residual and RMS norm, forward.
#include "common/rms_fusions.h"
#include "cpu/ops/norm_forward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const SandwichForward& fused) {
  const NormForward &inner = fused.inner, &outer = fused.outer;
  Input<Real> xs(inner.x), residuals(outer.x);
  Scales<Real> inner_scales(walk, inner.affine), outer_scales(walk, outer.affine);
  Derived<Real> rounded;
  while (walk.next_row()) {
    const auto of_x = measure<Real, 0>(walk, inner, xs);
    if (!of_x) continue;
    const auto totals = [&, standardize = *of_x](Tile tile) {
      return rounded(tile, [&](Real* values) {
        const Real *x = xs(tile), *residual = residuals(tile);
        walk.write(fused.total, tile, [=, scale = inner_scales(tile)](auto at) {
          const Vector<Real> total = standardize(at(x)) * scale(at) + at(residual);
          at.store(values, total);
          return total;
        });
        round_to(outer.x.dtype, values, tile.size);
      });
    };
    const auto of_total = measure<Real, 1>(walk, outer, totals);
    if (!of_total || !outer.y) continue;
    walk.for_tiles([&, standardize = *of_total](Tile tile) {
      walk.write(outer.y, tile, [=, total = totals(tile), scale = outer_scales(tile)](auto at) {
        return standardize(at(total)) * scale(at);
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const SandwichForward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.inner.x, fused.outer.x};
  const RowJob job{.layout = fused.inner.layout,
                   .arithmetic = arithmetic_type(fused.inner.x.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = 2};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
