// Cross-entropy, forward.
#include "cpu/ops/logits.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1>& walk, const CrossEntropyForward& loss) {
  const Classes& classes = loss.classes;
  const int64_t width = classes.layout.width;
  const Real per_class = 1 / static_cast<Real>(width);
  const SoftCap<Real> cap(classes.soft_cap);
  Input<Real> input(classes.logits), label_input(classes.logits);
  Scratch<Real> capped;
  const auto logits_of = [&](const Real* x, int size) -> const Real* {
    if (!cap) return x;
    for_vectors<Real>(size, [&](auto at) { at.store(capped.values, cap(at(x))); });
    return capped.values;
  };

  while (walk.next_row()) {
    ClassSums<Real> sums;
    const auto of_tile = [&](Tile tile) {
      const Real* z = logits_of(input(tile), tile.size);
      const Real maximum = max_of<Real>(tile.size, kLowest<Real>, [=](auto at) { return at(z); });
      const auto next = walk.after(tile);
      const auto both = sum_two<Real>(tile.size, [=](auto at, auto& exps, auto& half_gaps) {
        next.fetch(at.index);
        const Vector<Real> half_below = at(z) * Real{0.5} - maximum / 2;
        exps += at.inside(Math<Real>::exp2(half_below * (2 * kLog2E<Real>)));
        half_gaps -= at.inside(half_below) * per_class;
      });
      return ClassSums<Real>{{maximum, both.first}, tile.size * per_class, both.second};
    };
    if (!walk.reduce(sums, of_tile) || !walk.leads_row()) continue;
    const int32_t label = loss.classes.labels.as<int32_t>()[walk.row()];
    loss.finish(walk.row(), sums, label,
                [&] { return *logits_of(label_input({label, walk.row() * width + label, 1}), 1); });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const CrossEntropyForward& loss, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const RowJob job{.layout = loss.classes.layout,
                   .arithmetic = arithmetic_type(loss.classes.logits.dtype),
                   .inputs = {&loss.classes.logits, 1},
                   .sums = {},
                   .summaries = 1};
  run_rows<walk_rows<float>, walk_rows<double>>(
      loss, job, workspace, threads.keeping_subnormals(loss.classes.soft_cap > kHugeCap));
}

}  // namespace jaxnorm::cpu
