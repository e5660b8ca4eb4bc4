// Gated activations, forward.
#include "common/gate.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/engine/row_walk.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const GateForward& forward) {
  const Gate& gate = forward.gate;
  Input<Real> xs(gate.x), ups(gate.up);
  Columns<Real> x_biases(walk, gate.x_bias), up_biases(walk, gate.up_bias);
  while (walk.next_row()) {
    walk.for_tiles([&](Tile tile) {
      const Real *x = xs(tile), *up = ups(tile), *x_bias = x_biases(tile),
                 *up_bias = up_biases(tile);
      Activations<Math<Real>>::with(gate.activation, [&](auto function) {
        walk.write(forward.y, tile, [=](auto at) {
          return function.value(at(x) + at(x_bias)) * (at(up) + at(up_bias));
        });
      });
    });
  }
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const GateForward& forward, Workspace workspace,
                            const Threads& threads) {
  const Buffer inputs[] = {forward.gate.x, forward.gate.up};
  const RowJob job{.layout = forward.gate.layout,
                   .arithmetic = arithmetic_type(forward.gate.x.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(forward, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
