// Bias, dropout, gate, residual and norm, backward.
#include "cpu/ops/branch.h"
#include "cpu/ops/norm_backward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 4>& walk, const AddNormBackward& fused) {
  const DropoutBackward& add = fused.add;
  const bool reaches_branch =
      add.dx || add.sums[DropoutBackward::kDbias] || add.sums[DropoutBackward::kDgate];
  BranchGradient<Real, false, NormBackward::kSums> branch(walk, add);
  Input<Real> cotangent(add.dtotal);
  Scratch<Real> kept;
  pull_back_norm<Real>(walk, fused.norm, fused.reaches_total(), [&](Tile tile, auto through_norm) {
    walk.write(fused.norm.dx, tile, [&, dtotal = cotangent(tile)](auto at) {
      const Vector<Real> d = through_norm(at) + at(dtotal);
      if (reaches_branch) at.store(kept.values, d);
      return d;
    });
    if (reaches_branch) branch.emit(walk, tile, kept.values);
  });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const AddNormBackward& fused, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {fused.norm.x, fused.norm.dy, fused.add.dtotal, fused.add.branch.x};
  const auto sums = fused.sums();
  const RowJob job{.layout = fused.norm.layout,
                   .arithmetic = arithmetic_type(fused.norm.x.dtype),
                   .inputs = inputs,
                   .sums = sums,
                   .summaries = fused.reaches_total() ? 1 : 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(fused, job, workspace,
                                                threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
