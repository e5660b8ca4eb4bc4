// Cross-entropy, forward.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1>& walk, const CrossEntropyForward& loss) {
  ClassLogits<Real> logits(walk, loss.classes);
  for (ClassSums<Real> sums; walk.next_row();) measure(walk, loss, logits, sums);
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const CrossEntropyForward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {loss.classes.logits};
  run_classes<walk_rows<float>, walk_rows<double>>(loss, inputs, 1, workspace, threads);
}

}  // namespace jaxnorm::cpu
