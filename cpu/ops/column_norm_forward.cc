// Group, instance and batch norm, moments, and norms over an inner axis, forward.
#include "common/column_norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/slab.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void measure(auto& slab, const ColumnInput& in, Input<Real>& input,
             PerChannel<Moments<Real>>& moments) {
  using Search = MomentsSearch<Real>;
  PerChannel<Search> searches;
  int64_t offsets[Search::kSamples];
  for (int i = 0; i < Search::kSamples; ++i)
    offsets[i] = slab.offset_of(Search::place_of(i, slab.count()));
  for (int c = 0; c < slab.channels(); ++c) {
    searches[c] = {};
    if (!in.centered()) continue;
    Real samples[Search::kSamples];
    for (int i = 0; i < Search::kSamples; ++i)
      samples[i] = Table{in.x}.at<Real>(0, offsets[i] + c * in.layout.after);
    searches[c].start(samples);
  }

  const Count<Real> count(slab.count());
  bool settled = false;
  for (int attempt = 0; attempt < Search::kMaxAttempts && !settled; ++attempt) {
    const auto numbers = [&](int c) { return std::array{searches[c].shrink, searches[c].pivot}; };
    slab.template sweep<kAdd>(numbers, [&](auto run) {
      for_vectors<Real>(run.tile.size, [=, x = input(run.tile)](auto at) {
        const Vector<Real> value = at.inside(at(x) * run.number(0, at) - run.number(1, at));
        run.add(at, value, value * value);
      });
    });
    settled = true;
    for (int c = 0; c < slab.channels(); ++c) {
      const Two<Real> sums = slab.reduced(c);
      settled &= searches[c].take({sums.first, sums.second}, count, in.centered());
      moments[c] = searches[c].moments;
    }
  }
}

template <typename Real>
void work_on(Slab<Real, 2>& slab, const ColumnNormForward& norm) {
  const ColumnInput& in = norm.in;
  const int64_t outer = slab.outer();
  Input<Real> input(in.x), shortcuts(in.shortcut);
  PerChannel<Moments<Real>> moments;
  const auto of_part = [&] { measure(slab, in, input, moments); };
  if ((!in.is_given() && !slab.reduce(norm, moments, of_part)) || !norm.y) return;

  const auto numbers = [&](int c) {
    ChannelOperands<Real> operands(in, outer, slab.channel(c), slab.group(c));
    if (!in.is_given()) operands.set_stats(moments[c], norm.epsilon);
    const ChannelCoefficients<Real> channel(in, operands);
    const Real prescale = channel.prescale(channel.is_huge());
    return std::array{prescale, channel.mean * prescale, channel.slope(channel.is_huge()),
                      channel.bias};
  };
  slab.sweep(numbers, [&](auto run) {
    const Real *x = input(run.tile), *shortcut = shortcuts(run.tile);
    const Real row_scale = in.is_inner() ? in.factor_at<Real>(outer, run.row) : 1;
    const Real row_bias = in.is_inner() ? in.bias.at<Real>(outer, run.row) : 0;
    Activations<Math<Real>>::with(in.activation, [&](auto function) {
      run.write(norm.y, [=](auto at) {
        const auto z =
            (at(x) * run.number(0, at) - run.number(1, at)) * run.number(2, at) + run.number(3, at);
        return function.value(z * row_scale + (at(shortcut) + row_bias));
      });
    });
  });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const ColumnNormForward& norm, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer inputs[] = {norm.in.x, norm.in.shortcut};
  const ColumnJob job{.layout = norm.in.layout,
                      .arithmetic = arithmetic_type(norm.in.x.dtype),
                      .inputs = inputs,
                      .reduces = !norm.in.is_given(),
                      .applies = bool{norm.y},
                      .by_row = norm.in.is_inner()};
  run_columns<work_on<float>, work_on<double>>(norm, job, workspace, threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
