// Softmax and log-softmax over an inner axis, backward.
#include "cpu/engine/slab.h"
#include "cpu/ops/logits.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void work_on(Slab<Real, 2>& slab, const InnerSoftmaxBackward& softmax) {
  Input<Real> input(softmax.input), cotangent(softmax.dy);
  Scratch<Real> scratch;
  PerChannel<Sum<Real>> totals;
  const bool log = softmax.log;
  const Real scale = softmax.scale;
  const auto numbers = [&](int c, Real total) {
    return std::array{softmax.maximum.real_at<Real>(slab.outer(), slab.channel(c)),
                      softmax.log_sum.real_at<Real>(slab.outer(), slab.channel(c)), total};
  };
  const auto probabilities = [&](auto run) -> const Real* {
    if (!softmax.maximum) return input(run.tile);
    const Real* z = scaled_logits<Real>(input(run.tile), run.tile.size, scale, scratch.values);
    for_vectors<Real>(run.tile.size, [&](auto at) {
      at.store(scratch.values, exp_vector<Real>((at(z) - run.number(0, at)) - run.number(1, at)));
    });
    return scratch.values;
  };
  // Where a softmax is 0 the cotangent may be anything, as that of a logarithm is.
  const auto weighted = [=](Vector<Real> p, Vector<Real> dy) {
    return log ? dy : p == 0 ? p : p * dy;
  };

  const auto of_part = [&] {
    slab.template sweep<kAdd>([&](int c) { return numbers(c, 0); },
                              [&](auto run) {
                                const Real *dy = cotangent(run.tile),
                                           *p = log ? dy : probabilities(run);
                                for_vectors<Real>(run.tile.size, [=](auto at) {
                                  run.add(at, weighted(at(p), at(dy)), Vector<Real>{});
                                });
                              });
    for (int c = 0; c < slab.channels(); ++c) totals[c] = {slab.reduced(c).first};
  };
  if (!slab.reduce(softmax, totals, of_part)) return;
  slab.sweep([&](int c) { return numbers(c, totals[c].value); },
             [&](auto run) {
               run.write(softmax.dx,
                         [=, dy = cotangent(run.tile), p = probabilities(run)](auto at) {
                           return (weighted(at(p), at(dy)) - at(p) * run.number(2, at)) * scale;
                         });
             });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const InnerSoftmaxBackward& softmax, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {softmax.input, softmax.dy};
  const ColumnJob job{.layout = softmax.layout,
                      .arithmetic = arithmetic_type(softmax.dy.dtype),
                      .inputs = inputs,
                      .reduces = true,
                      .applies = true};
  run_columns<work_on<float>, work_on<double>>(softmax, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
