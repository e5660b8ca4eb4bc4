// Bias, dropout, gate, residual and norm, forward.
#include "cpu/ops/branch.h"
#include "cpu/ops/norm_forward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const AddNormForward& fused) {
  Total<Real, false> total(walk, fused.add);
  Derived<Real> rounded;
  const auto load = [&](Tile tile) {
    return rounded(tile, [&](Real* values) {
      total.write(walk, tile, [=](auto at, Vector<Real> vector) { at.store(values, vector); });
      round_to(fused.add.residual.dtype, values, tile.size);
    });
  };
  normalize<Real>(walk, fused.norm, load, [&] { return measure<Real>(walk, fused.norm, load); });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const AddNormForward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.add.branch.x, fused.add.residual};
  const RowJob job{.layout = fused.norm.layout,
                   .arithmetic = arithmetic_type(fused.norm.x.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = fused.norm.summaries()};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
