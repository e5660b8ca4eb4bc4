// Group, instance and batch norm, moments, and norms over an inner axis, forward.
#include "cuda/engine/columns.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/row_affine.cuh"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes, int kColumns, bool kIsLean, bool kInner>
struct ColumnNormForwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = Moments<Real>;
  using Search = MomentsSearch<Real>;
  enum { kX, kShortcut };
  static constexpr bool kLean = kIsLean;
  static constexpr int kStreams = kInner || kLean ? 1 : 2, kVector = kColumns, kBlocks = 3;

  ColumnNormForward problem;

  template <typename Slab>
  JAXNORM_DEVICE void operator()(Slab& slab) const {
    const ColumnInput& in = problem.in;
    const bool given = !kInner && !kLean && in.is_given();
    ChannelOperands<Real> operands;
    if (!kInner && slab.has_channel())
      operands = {in, slab.outer(), slab.channel(), slab.group(), given};
    const RowAffine<Real, kInner> affine(in, slab);

    Summary moments;
    if (!given) {
      if (slab.measures()) moments = measure(slab);
      if (!slab.has_groups() && !slab.join_later(problem, moments)) return;
      if (slab.has_groups() && slab.leads_group())
        problem.close_group(slab.outer(), slab.group(), moments);
    }
    if (!kLean && !problem.y) return;

    const auto numbers = slab.spread([&] {
      if (!given) operands.set_stats(moments, problem.epsilon);
      const ChannelLine<Real> line(in, operands);
      return array_of(line.mean, line.rstd * line.scale, line.bias);
    });
    Activations<Math<Real>>::with(in.activation, [&](auto function) {
      slab.for_rows([&](auto row) {
        auto z = row.read(kX);
        unrolled<kVector>(
            [&](int e) { z[e] = fma(z[e] - numbers[0][e], numbers[1][e], numbers[2][e]); });
        if (kInner) {
          const Real scale = affine.scale(row.index()), bias = affine.bias(row.index());
          unrolled<kVector>([&](int e) { z[e] = fma(z[e], scale, bias); });
        } else if (!kLean) {
          rarely(bool{in.shortcut}, [&] {
            const auto shortcut = row.read(kShortcut);
            unrolled<kVector>([&](int e) { z[e] += shortcut[e]; });
          });
        }
        unrolled<kVector>([&](int e) { z[e] = function.value(z[e]); });
        row.write(problem.y, z);
      });
    });
  }

  // The moments of the group if the launch sees it whole, and otherwise of the channel's part.
  template <typename Slab>
  JAXNORM_DEVICE Summary measure(Slab& slab) const {
    const ColumnInput& in = problem.in;
    const bool whole = slab.has_groups();
    // Whole groups start from 0, since they are on chip or short. A part is dear to read again.
    Search search;
    if (!whole && in.centered() && slab.has_channel()) search.start(samples(slab).element);
#pragma unroll 1
    for (int attempt = 0; attempt < Search::kMaxAttempts; ++attempt) {
      PerColumn<PowerSums<Real>, kVector> each{};
      const auto add_up = [&](auto term) {
        slab.for_rows([&](auto row) {
          const auto x = row.read(kX);
          unrolled<kVector>([&](int e) {
            const Real value = term(x[e], e);
            each[e] = {each[e].values + value, fma(value, value, each[e].squares)};
          });
        });
      };
      if (whole && attempt == 0) {
        add_up([](Real x, int) { return x; });
      } else {
        const auto numbers = slab.spread([&] { return array_of(search.shrink, -search.pivot); });
        add_up([&](Real x, int e) { return fma(x, numbers[0][e], numbers[1][e]); });
      }
      PowerSums<Real> sums = slab.pool(each);
      if (whole) sums = slab.join(sums, [](auto of_channel, bool) { return of_channel; });
      bool settled = true;
      if (slab.has_channel()) {
        const Count<Real> count = whole ? slab.group_count() : Count<Real>(slab.count());
        settled = search.take(sums, count, in.centered());
      }
      if (all_threads(settled)) break;
    }
    return search.moments;
  }

  template <typename Slab>
  JAXNORM_DEVICE PerColumn<Real, Search::kSamples> samples(const Slab& slab) const {
    PerColumn<Real, Search::kSamples> values;
    Types::with(problem.in.x.dtype, [&]<typename T>(T) {
      unrolled<Search::kSamples>([&](int i) {
        values[i] = widen(problem.in.x.as<T>()[slab.sample_offset(
            [=](int64_t count) { return Search::place_of(i, count); })]);
      });
    });
    return values;
  }
};

template <typename Types, int kColumns, bool kLean>
using ByChannel = ColumnNormForwardOp<Types, kColumns, kLean, false>;
template <typename Types, int kColumns, bool kLean>
using ByRow = ColumnNormForwardOp<Types, kColumns, kLean, true>;

}  // namespace

void run(const ColumnNormForward& norm, Workspace workspace, Stream stream) {
  const ColumnInput& in = norm.in;
  const ColumnLayout& layout = in.layout;
  if (in.kind == ColumnNorm::kGroups && !norm.y && layout.before == 1)
    return run_row_moments(norm, workspace, stream);
  const Buffer streams[] = {in.x, in.shortcut};
  const ColumnJob job{.layout = layout,
                      .streams = streams,
                      .results = {&norm.y, 1},
                      .summarizes = !in.is_given(),
                      .applies = bool{norm.y},
                      .is_usual = !in.shortcut,
                      .has_row_numbers = in.is_inner()};
  in.is_inner() ? run_columns<ByRow>(norm, job, workspace, stream)
                : run_columns<ByChannel>(norm, job, workspace, stream);
}

}  // namespace jaxnorm::gpu
