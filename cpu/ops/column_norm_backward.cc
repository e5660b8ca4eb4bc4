// Group, instance and batch norm, moments, and norms over an inner axis, backward.
#include "common/column_norm.h"
#include "cpu/core/math.h"
#include "cpu/engine/slab.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

// The numbers of a channel.
enum { kMean, kRstd, kScale, kBias, kSlope, kShift };

template <typename Real>
void work_on(Slab<Real, 3>& slab, const ColumnNormBackward& norm) {
  using Sums = NormGradientSums<Real>;
  const ColumnInput& in = norm.in;
  const int64_t outer = slab.outer();
  Input<Real> input(in.x), cotangent(norm.dy), shortcuts(in.shortcut);
  Scratch<Real> pulled_back;
  PerChannel<Sums> sums;
  const Real per_value = 1 / static_cast<Real>(in.layout.per_channel() * in.layout.members);
  const auto line_of = [&](int c) {
    return ChannelLine<Real>(in, {in, outer, slab.channel(c), slab.group(c)});
  };

  // One sweep takes the channels' sums, or writes the gradients, or with given statistics both.
  const auto sweep = [&]<Pooling kPooling>(bool writes) {
    const auto numbers = [&](int c) {
      const ChannelLine<Real> line = line_of(c);
      const auto dx = norm.line_of(outer, slab.group(c), line,
                                   kPooling == kAdd || in.is_given() ? Sums{} : sums[c], per_value);
      return std::array{line.mean, line.rstd, line.scale, line.bias, dx.slope, dx.shift};
    };
    slab.template sweep<kPooling>(numbers, [&](auto run) {
      const int size = run.tile.size;
      const Real *x = input(run.tile), *dz = cotangent(run.tile);
      const Real row_scale = in.is_inner() ? in.factor_at<Real>(outer, run.row) : 1;
      const auto centred = [=](auto at) {
        return (at(x) - run.number(kMean, at)) * run.number(kRstd, at);
      };
      const auto affine = [=](auto at) {
        return centred(at) * run.number(kScale, at) + run.number(kBias, at);
      };
      if (in.activation != Activation::kNone) {
        const Real row_bias = in.is_inner() ? in.bias.at<Real>(outer, run.row) : 0;
        Activations<Math<Real>>::with(in.activation, [&](auto function) {
          for_vectors<Real>(
              size, [=, shortcut = shortcuts(run.tile), target = pulled_back.values](auto at) {
                at.store(target, function.pull_back(
                                     affine(at) * row_scale + (at(shortcut) + row_bias), at(dz)));
              });
        });
        dz = pulled_back.values;
      }
      if (kPooling == kAdd) {
        for_vectors<Real>(size, [=](auto at) {
          const Vector<Real> g = at(dz) * row_scale;
          run.add(at, g, g * at.inside(centred(at)));
        });
      }
      if (!writes) return;
      if (norm.dshortcut) run.write(norm.dshortcut, [=](auto at) { return at(dz); });
      if (in.is_inner() && (norm.dscale || norm.dbias)) {
        const auto both = sum_two<Real>(size, [=](auto at, auto& dscale, auto& dbias) {
          dscale += at(dz) * at.inside(affine(at));
          dbias += at(dz);
        });
        slab.store_row_sum(0, run.row, both.first);
        slab.store_row_sum(1, run.row, both.second);
      }
      if (!norm.dx) return;
      run.write(norm.dx, [=](auto at) {
        const Vector<Real> g = at(dz) * row_scale * run.number(kScale, at);
        return g * run.number(kRstd, at) +
               (centred(at) * run.number(kSlope, at) + run.number(kShift, at));
      });
    });
  };

  const auto of_part = [&] {
    sweep.template operator()<kAdd>(in.is_given());
    for (int c = 0; c < slab.channels(); ++c) {
      const Two<Real> pooled = slab.pooled(c);
      sums[c] = {pooled.first, pooled.second + line_of(c).shift * pooled.first};
    }
  };
  if (norm.summarizes() && !(slab.summarize(norm, sums, of_part) && norm.applies())) return;
  sweep.template operator()<kNothing>(true);
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const ColumnNormBackward& norm, Workspace workspace,
                            const Threads& threads) {
  using namespace JAXNORM_ISA;
  const Buffer streams[] = {norm.in.x, norm.dy, norm.in.shortcut};
  const Buffer row_sums[] = {norm.dscale, norm.dbias};
  const ColumnJob job{.layout = norm.in.layout,
                      .arithmetic = arithmetic_type(norm.in.x.dtype),
                      .streams = streams,
                      .summarizes = norm.summarizes(),
                      .applies = norm.applies(),
                      .by_row = norm.in.is_inner(),
                      .row_sums = {row_sums, norm.in.is_inner() ? 2u : 0u}};
  run_columns<work_on<float>, work_on<double>>(norm, job, workspace, threads);
}

}  // namespace jaxnorm::cpu
