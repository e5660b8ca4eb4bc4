// Cross-entropy and its gradient, while a row is in the caches.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1, true>& walk, const CrossEntropyWithGradient& loss) {
  const Smoothing<Real> smoothing(loss.classes);
  ClassLogits<Real> logits(walk, loss.classes, loss.bias);

  while (walk.next_row()) {
    ClassSums<Real> sums;
    if (!measure(walk, loss, logits, sums) || !loss.dlogits) continue;
    const int32_t label = loss.classes.labels.as<int32_t>()[walk.row()];
    const ClassWeights<Real> weights(loss, smoothing, label, sums.exps, walk.number(loss.dloss),
                                     walk.number(loss.dlogsumexp), walk.number(loss.dsquare));
    write_gradient(walk, loss.dlogits, logits, sums.exps.maximum, sums.exps.log_sum(), label,
                   weights);
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const CrossEntropyWithGradient& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {loss.classes.logits};
  run_classes<walk_rows<float>, walk_rows<double>>(loss, inputs, 1, workspace, threads);
}

}  // namespace jaxnorm::cpu
