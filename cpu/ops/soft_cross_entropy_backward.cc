// Cross-entropy with soft labels, backward.
#include "cpu/ops/classes.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2, true>& walk, const SoftCrossEntropyBackward& loss) {
  const Classes& classes = loss.classes;
  const Smoothing<Real> smoothing(classes);
  ClassLogits<Real> logits(walk, classes);
  Input<Real> labels(classes.labels);

  while (walk.next_row()) {
    const Real maximum = walk.number(classes.saved.maximum),
               log_sum = walk.number(classes.saved.log_sum), dloss = walk.number(loss.dloss),
               dlogsumexp = walk.number(loss.dlogsumexp);
    const Real of_probability = dloss * walk.number(loss.mass) + dlogsumexp;
    const auto zeros = [](auto) { return Vector<Real>{}; };
    walk.for_tiles([&](Tile tile) {
      const Real *z = logits(tile), *label = labels(tile);
      if (loss.dlabels && dloss == 0) {
        walk.write(loss.dlabels, tile, zeros);
      } else if (loss.dlabels) {  // First, because dlogits may overwrite z.
        walk.write(loss.dlabels, tile, [=](auto at) {
          return smoothing.label_gradient(at(label), (at(z) - maximum) - log_sum, dloss);
        });
      }
      if (!loss.dlogits) return;
      if (dloss == 0 && dlogsumexp == 0) return walk.write(loss.dlogits, tile, zeros);
      walk.write(loss.dlogits, tile, [=, cap = logits.cap](auto at) {
        const Vector<Real> p = exp_vector<Real>((at(z) - maximum) - log_sum),
                           d = p * of_probability - smoothing(at(label)) * dloss;
        return cap ? d * cap.slope_at(at(z)) : d;
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const SoftCrossEntropyBackward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {loss.classes.logits, loss.classes.labels};
  run_classes<walk_rows<float>, walk_rows<double>>(loss, inputs, 0, workspace, threads);
}

}  // namespace jaxnorm::cpu
