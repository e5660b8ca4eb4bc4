// Cross-entropy and its gradient, while a row is in the caches.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1, true>& walk, const CrossEntropyWithGradient& loss) {
  const Classes& classes = loss.classes;
  const Smoothing<Real> smoothing(classes);
  ClassLogits<Real> logits(walk, classes, loss.bias);

  while (walk.next_row()) {
    const int32_t label = classes.labels.as<int32_t>()[walk.row()];
    ClassSums<Real> sums;
    const auto of_tile = [&](Tile tile) {
      const bool has_label = label >= tile.column && label - tile.column < tile.size;
      return class_sums(walk, tile, logits(tile),
                        tile.size * smoothing.spread + has_label * smoothing.kept,
                        [=, hot = one_hot(tile, label, smoothing.kept)](auto at) {
                          return hot(at) + smoothing.spread;
                        });
    };
    if (!walk.reduce(sums, of_tile)) continue;
    if (walk.leads_row()) loss.losses.store(walk.row(), sums, {});
    if (!loss.dlogits) continue;
    const ClassWeights<Real> weights(smoothing, sums, walk.number(loss.dloss),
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
