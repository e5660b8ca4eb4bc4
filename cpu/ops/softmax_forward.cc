// Softmax and log-softmax, forward.
#include "cpu/ops/logits.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1, true>& walk, const SoftmaxForward& softmax) {
  LogitsReader<Real> reader(walk, softmax.logits);
  Scratch<Real> scratch;
  Real* const held = scratch.values;
  const bool one_tile = softmax.layout.width <= kTileWidth;
  // A softmax of one tile keeps its exponentials. Anything else goes back to the logits.
  const bool keeps_exps = one_tile && !softmax.log;

  while (walk.next_row()) {
    ExpSum<Real> row;
    const auto of_tile = [&](Tile tile) {
      const Real maximum = reader.read(tile, held);
      const auto next = walk.after(tile);
      return ExpSum<Real>{maximum, sum_of<Real>(reader.kept(tile).visible, [=](auto at) {
                            next.fetch(at.index);
                            const auto exps = exp_vector<Real>(at(held) - maximum);
                            if (keeps_exps) at.store(held, exps);
                            return at.inside(exps);
                          })};
    };
    if (!walk.summarize(row, of_tile)) continue;
    const Real maximum = row.maximum, inverse = 1 / row.sum;
    const Real log_sum = softmax.log || softmax.saved.log_sum ? row.log_sum() : 0;
    walk.write_number(softmax.saved.maximum, maximum);
    walk.write_number(softmax.saved.log_sum, log_sum);
    if (!softmax.y) continue;

    walk.for_tiles([&](Tile tile) {
      const auto write = [&](auto value) { walk.write(softmax.y, tile, value); };
      const auto kept = reader.kept(tile);
      if (!row.is_regular()) {
        const Real masked = softmax.log ? -kInfinity<Real> : 0;
        return write([=](auto at) { return kept.select(at, splat(kNan<Real>), masked); });
      }
      if (keeps_exps) {
        for (int i = kept.visible; i < tile.size; ++i) held[i] = 0;
        return write([=](auto at) { return at(held) * inverse; });
      }
      if (!one_tile) reader.read(tile, held);
      if (softmax.log) return write([=](auto at) { return (at(held) - maximum) - log_sum; });
      write([=](auto at) { return exp_vector<Real>(at(held) - maximum) * inverse; });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const SoftmaxForward& softmax, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const RowJob job{.layout = softmax.layout,
                   .arithmetic = arithmetic_type(softmax.logits.x.dtype),
                   .streams = {&softmax.logits.x, 1},
                   .sums = {},
                   .summaries = 1};
  run_rows<walk_rows<float>, walk_rows<double>>(softmax, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
