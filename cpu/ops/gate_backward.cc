// Gated activations, backward.
#include "common/gate.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 3>& walk, const GateBackward& backward) {
  const Gate& gate = backward.gate;
  Input<Real> xs(gate.x), ups(gate.up), dys(backward.dy);
  Columns<Real> x_biases(walk, gate.x_bias), up_biases(walk, gate.up_bias);
  Scratch<Real> dups;
  while (walk.next_row()) {
    walk.for_tiles([&](Tile tile) {
      const Real *x = xs(tile), *up = ups(tile), *dy = dys(tile), *x_bias = x_biases(tile),
                 *up_bias = up_biases(tile);
      Real* const dup = dups.values;
      Real* const dx_bias = walk.sums(GateBackward::kDxBias, tile);
      Real* const dup_bias = walk.sums(GateBackward::kDupBias, tile);
      // The activation and its slope share their exponential, so one loop takes both.
      Activations<Math<Real>>::with(gate.activation, [&](auto function) {
        walk.write(backward.dx, tile, [=](auto at) {
          const Vector<Real> z = at(x) + at(x_bias), d = at(dy), opened = function.value(z);
          const Vector<Real> dx = function.pull_back(z, d * (at(up) + at(up_bias)));
          at.store(dup, d * opened);
          if (dx_bias) at.add_to(dx_bias, dx);
          return dx;
        });
      });
      walk.write(backward.dup, tile, [=](auto at) {
        if (dup_bias) at.add_to(dup_bias, at(dup));
        return at(dup);
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const GateBackward& backward, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {backward.gate.x, backward.gate.up, backward.dy};
  const RowJob job{.layout = backward.gate.layout,
                   .arithmetic = arithmetic_type(backward.gate.x.dtype),
                   .inputs = inputs,
                   .sums = backward.sums,
                   .summaries = 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(backward, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
