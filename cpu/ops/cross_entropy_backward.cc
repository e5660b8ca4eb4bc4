// Cross-entropy, backward.
#include "cpu/ops/logits.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1, true>& walk, const CrossEntropyBackward& loss) {
  const Classes& classes = loss.classes;
  const Real smoothing = classes.smoothing, spread = classes.smoothing / classes.layout.width;
  const SoftCap<Real> cap(classes.soft_cap);
  Input<Real> input(classes.logits);

  while (walk.next_row()) {
    const Real maximum = walk.number(classes.saved.maximum);
    const Real shift = walk.number(classes.saved.log_sum) * -kLog2E<Real>;
    const int32_t label = classes.labels.as<int32_t>()[walk.row()];
    const ClassWeights<Real> weights(classes, smoothing, spread, label, walk.number(loss.dloss),
                                     walk.number(loss.dlogsumexp));
    walk.for_tiles([&](Tile tile) {
      const auto write = [&](auto value) { walk.write(loss.dlogits, tile, value); };
      if (weights.is_zero) return write([](auto) { return Vector<Real>{}; });
      const Real* x = input(tile);
      const int place = greater<int64_t>(-1, lesser<int64_t>(label - tile.column, kTileWidth));
      const auto gradient = [=](auto at, Vector<Real> z) {
        const auto p = Math<Real>::exp2((z - maximum) * kLog2E<Real> + shift);
        Vector<Real> d = p * weights.of_probability - weights.of_class;
        if (static_cast<unsigned>(place - at.index) < kLanes<Real>) {
          d = lane_numbers<Real>() == place - at.index ? d - weights.of_label : d;
        }
        return d;
      };
      if (!cap) return write([=](auto at) { return gradient(at, at(x)); });
      write([=](auto at) {
        const Vector<Real> z = cap(at(x));
        return gradient(at, z) * cap.slope_at(z);
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const CrossEntropyBackward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const RowJob job{.layout = loss.classes.layout,
                   .arithmetic = arithmetic_type(loss.dlogits.dtype),
                   .inputs = {&loss.classes.logits, 1},
                   .sums = {},
                   .summaries = 0};
  run_rows<walk_rows<float>, walk_rows<double>>(
      loss, job, workspace, threads.keeping_subnormals(loss.classes.soft_cap > kHugeCap));
}

}  // namespace jaxnorm::cpu
