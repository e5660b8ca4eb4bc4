// RMS norm and a rotation, backward.
#include "cpu/ops/norm_backward.h"
#include "cpu/ops/ops.h"
#include "cpu/ops/rotator.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const RotatedNormBackward& fused) {
  const NormBackward& norm = fused.norm;
  Input<Real> xs(norm.x), dys(norm.dy);
  Scales<Real> scales(walk, norm.affine);
  Rotator<Real> rotator(walk, fused.rotation);
  Derived<Real> rotated_back;
  const auto load = [&](Tile tile) {
    const Real* dz = rotated_back(tile, [&](Real* values) {
      const auto back = rotator.transposed(tile, [dy = dys(tile)](auto at) { return at(dy); });
      for_vectors<Real>(tile.size, [=](auto at) { at.store(values, back(at)); });
    });
    return NormTile<Real>{xs(tile), dz};
  };
  while (walk.next_row()) {
    RowGradient<Real> row(walk, norm, scales);
    if (!row.reduce(walk, load)) continue;
    walk.for_tiles([&](Tile tile) { walk.write(norm.dx, tile, row.dx(walk, tile, load(tile))); });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const RotatedNormBackward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.norm.x, fused.norm.dy};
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
