// Layer norm and RMS norm, forward.
#include "common/norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/ops/ops.h"
#include "cpu/ops/tile_moments.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Arithmetic>
struct NormForwardOp {
  using Real = Arithmetic;
  static constexpr int kStreams = 1;

  const NormForward& norm;

  void operator()(RowWalk<Real, kStreams>& walk) const {
    Input<Real> input(norm.x);
    Columns<Real> scales(walk, norm.affine.scale, 1), biases(walk, norm.affine.bias);
    const Real offset = norm.affine.scale ? norm.affine.scale_offset : 0;

    while (walk.next_row()) {
      Moments<Real> moments;
      const auto of_tile = [&](Tile tile) {
        return tile_moments(input(tile), tile.size, norm.centered);
      };
      if (!walk.summarize(moments, of_tile)) continue;
      const Real mean = moments.mean, rstd = moments.rstd(norm.epsilon);
      walk.write_number(norm.stats.mean, mean);
      walk.write_number(norm.stats.correction, moments.correction);
      walk.write_number(norm.stats.rstd, rstd);
      walk.write_number(norm.variance, moments.variance());
      if (!norm.y) continue;

      const Real shift = -moments.correction * rstd;
      walk.for_tiles([&](Tile tile) {
        const Real *x = input(tile), *scale = scales(tile), *bias = biases(tile);
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          walk.write(norm.y, tile, [=](auto at) {
            const auto normalised = (at(x) - mean) * rstd + shift;
            return function.value(normalised * (at(scale) + offset) + at(bias));
          });
        });
      });
    }
  }
};

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const NormForward& norm, Workspace workspace, const Threads& threads) {
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = {&norm.x, 1},
                   .sums = {},
                   .summaries = 1};
  JAXNORM_ISA::run_rows<JAXNORM_ISA::NormForwardOp>(norm, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
