// Cross-entropy, forward.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1>& walk, const CrossEntropyForward& loss) {
  const Classes& classes = loss.classes;
  const int64_t width = classes.layout.width;
  const Real per_class = 1 / static_cast<Real>(width);
  ClassLogits<Real> logits(walk, classes), label_logit(walk, classes);

  while (walk.next_row()) {
    ClassSums<Real> sums;
    const auto of_tile = [&](Tile tile) {
      return class_sums(walk, tile, logits(tile), tile.size * per_class,
                        [=](auto) { return splat(per_class); });
    };
    if (!walk.reduce(sums, of_tile) || !walk.leads_row()) continue;
    const int32_t label = classes.labels.as<int32_t>()[walk.row()];
    loss.finish(walk.row(), sums, label,
                [&] { return *label_logit({label, walk.row() * width + label, 1}); });
  }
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
