// RMS norm with a gate before or after it, forward.
#include "common/rms_fusions.h"
#include "cpu/ops/norm_forward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const GatedNormForward& fused) {
  const NormForward& norm = fused.norm;
  Input<Real> xs(norm.x), gates(fused.gate.values);
  Scales<Real> scales(walk, norm.affine);
  Derived<Real> products;
  const auto gated = [&](Tile tile) {
    return products(tile, [&](Real* product) {
      const Real *x = xs(tile), *gate = gates(tile);
      Activations<Math<Real>>::with(fused.gate.activation, [&](auto function) {
        for_vectors<Real>(tile.size,
                          [=](auto at) { at.store(product, at(x) * function.value(at(gate))); });
      });
    });
  };
  while (walk.next_row()) {
    const auto measured = measure<Real>(
        walk, norm, [&](Tile tile) { return fused.gate.is_first ? gated(tile) : xs(tile); });
    if (!measured || !norm.y) continue;
    walk.for_tiles([&, standardize = *measured](Tile tile) {
      const auto scale = scales(tile);
      if (fused.gate.is_first) {
        return walk.write(norm.y, tile,
                          [=, x = gated(tile)](auto at) { return standardize(at(x)) * scale(at); });
      }
      const Real *x = xs(tile), *gate = gates(tile);
      Activations<Math<Real>>::with(fused.gate.activation, [&](auto function) {
        walk.write(norm.y, tile, [=](auto at) {
          return standardize(at(x)) * scale(at) * function.value(at(gate));
        });
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const GatedNormForward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.norm.x, fused.gate.values};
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
