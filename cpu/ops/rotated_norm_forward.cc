// RMS norm and a rotation, forward.
#include "cpu/ops/ops.h"
#include "cpu/ops/rotator.h"
#include "cpu/ops/short_rows.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1>& walk, const RotatedNormForward& fused) {
  const NormForward& norm = fused.norm;
  Input<Real> xs(norm.x);
  Scales<Real> scales(walk, norm.affine);
  Rotator<Real> rotator(walk, fused.rotation);
  ShortRows<Real> measure(walk.layout(), norm);
  walk.for_tiles([&](Tile tile) { rotator.fold(tile, scales(tile)); });
  while (walk.next_row()) {
    const auto measured = measure(walk, xs);
    if (!measured || !norm.y) continue;
    walk.for_tiles([&, rstd = measured->rstd()](Tile tile) {
      const auto normalized = [=, x = xs(tile)](auto at) { return at(x) * rstd; };
      rotator.rotate(tile, normalized, [&](auto y) { walk.write(norm.y, tile, y); });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const RotatedNormForward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.norm.x};
  const RowJob job{.layout = fused.norm.layout,
                   .arithmetic = arithmetic_type(fused.norm.x.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = 1};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
