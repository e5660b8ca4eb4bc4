// Dropout with a bias, and with an activation or a gate and a residual, forward.
#include "cpu/ops/branch.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const DropoutForward& add) {
  Total<Real, true> total(walk, add);
  while (walk.next_row()) {
    walk.for_tiles([&](Tile tile) { total.write(walk, tile, [](auto, auto) {}); });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const DropoutForward& add, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {add.branch.x, add.residual};
  const RowJob job{.layout = add.layout,
                   .arithmetic = arithmetic_type(add.branch.x.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(add, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
