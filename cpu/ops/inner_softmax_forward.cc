// Softmax and log-softmax over an inner axis, forward.
#include "cpu/engine/slab.h"
#include "cpu/ops/logits.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void work_on(Slab<Real, 1>& slab, const InnerSoftmaxForward& softmax) {
  Input<Real> input(softmax.x);
  Scratch<Real> scaled;
  const auto logits = [&](Tile tile) {
    return scaled_logits<Real>(input(tile), tile.size, softmax.scale, scaled.values);
  };
  PerChannel<ExpSum<Real>> exps;
  const auto of_part = [&] {
    slab.template sweep<kMaximum>(
        [](int) { return std::array<Real, 0>{}; },
        [&](auto run) {
          for_vectors<Real>(run.tile.size,
                            [=, z = logits(run.tile)](auto at) { run.maximize(at, at(z)); });
        });
    for (int c = 0; c < slab.channels(); ++c) exps[c].maximum = slab.reduced(c).first;
    slab.template sweep<kAdd>(
        [&](int c) { return std::array{exps[c].maximum}; },
        [&](auto run) {
          for_vectors<Real>(run.tile.size, [=, z = logits(run.tile)](auto at) {
            run.add(at, at.inside(exp_vector<Real>(at(z) - run.number(0, at))), Vector<Real>{});
          });
        });
    for (int c = 0; c < slab.channels(); ++c) exps[c].sum = slab.reduced(c).first;
  };
  if (!slab.reduce(softmax, exps, of_part) || !softmax.y) return;

  const auto numbers = [&](int c) {
    return std::array{exps[c].maximum, softmax.log ? exps[c].log_sum() : 1 / exps[c].sum};
  };
  slab.sweep(numbers, [&](auto run) {
    const auto below = [=, z = logits(run.tile)](auto at) { return at(z) - run.number(0, at); };
    if (softmax.log)
      return run.write(softmax.y, [=](auto at) { return below(at) - run.number(1, at); });
    run.write(softmax.y, [=](auto at) { return exp_vector<Real>(below(at)) * run.number(1, at); });
  });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const InnerSoftmaxForward& softmax, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const ColumnJob job{.layout = softmax.layout,
                      .arithmetic = arithmetic_type(softmax.x.dtype),
                      .inputs = {&softmax.x, 1},
                      .reduces = true,
                      .applies = bool{softmax.y}};
  run_columns<work_on<float>, work_on<double>>(softmax, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
