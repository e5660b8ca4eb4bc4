// Cross-entropy, backward.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1, true>& walk, const CrossEntropyBackward& loss) {
  const Classes& classes = loss.classes;
  const Smoothing<Real> smoothing(classes);
  ClassLogits<Real> logits(walk, classes);

  while (walk.next_row()) {
    const int32_t label = classes.labels.as<int32_t>()[walk.row()];
    const ClassWeights<Real> weights(classes, smoothing, label, walk.number(loss.dloss),
                                     walk.number(loss.dlogsumexp));
    write_gradient(walk, loss.dlogits, logits, walk.number(classes.saved.maximum),
                   walk.number(classes.saved.log_sum), label, weights);
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const CrossEntropyBackward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {loss.classes.logits};
  run_classes<walk_rows<float>, walk_rows<double>>(loss, inputs, 0, workspace, threads);
}

}  // namespace jaxnorm::cpu
