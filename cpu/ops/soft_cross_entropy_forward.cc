// Cross-entropy with soft labels, forward.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const SoftCrossEntropyForward& loss) {
  const Classes& classes = loss.classes;
  const Smoothing<Real> smoothing(classes);
  ClassLogits<Real> logits(walk, classes);
  Input<Real> labels(classes.labels);

  while (walk.next_row()) {
    ClassSums<Real> sums;
    const auto of_tile = [&](Tile tile) {
      const auto target = [=, label = labels(tile)](auto at) { return smoothing(at(label)); };
      const Real mass = sum_of<Real>(tile.size, [=](auto at) { return at.inside(target(at)); });
      return class_sums(walk, tile, logits(tile), mass, target);
    };
    if (walk.reduce(sums, of_tile) && walk.leads_row()) loss.finish(walk.row(), sums);
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const SoftCrossEntropyForward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {loss.classes.logits, loss.classes.labels};
  run_classes<walk_rows<float>, walk_rows<double>>(loss, inputs, 1, workspace, threads);
}

}  // namespace jaxnorm::cpu
