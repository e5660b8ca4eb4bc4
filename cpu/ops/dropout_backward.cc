// Dropout with a bias, and with an activation or a gate, backward.
#include "cpu/ops/branch.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const DropoutBackward& add) {
  BranchGradient<Real, true, 0> branch(walk, add);
  Input<Real> dtotal(add.dtotal);
  while (walk.next_row()) {
    walk.for_tiles([&](Tile tile) { branch.emit(walk, tile, dtotal(tile)); });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const DropoutBackward& add, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {add.dtotal, add.branch.x};
  const RowJob job{.layout = add.layout,
                   .arithmetic = arithmetic_type(add.dtotal.dtype),
                   .inputs = inputs,
                   .sums = add.sums,
                   .summaries = 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(add, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
