// Group, instance and batch norm, moments, and norms over an inner axis, backward.
#include "cuda/engine/columns.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/row_affine.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes, int kColumns, bool kIsLean, bool kInner>
struct ColumnNormBackwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = NormGradientSums<Real>;
  using Held = PerColumn<Real, kColumns>;
  using Identity = typename Activations<Math<Real>>::Identity;
  enum { kX, kDy, kShortcut };
  static constexpr bool kLean = kIsLean;
  static constexpr int kStreams = kInner || kLean ? 2 : 3, kVector = kColumns,
                       kBlocks = kColumns == 8 ? 2 : 3;
  // A resident slab can keep dz in dy's place, and pull back through the activation only once.
  // bfloat16 can afford that rounding, and has float32's range.
  static constexpr bool kKeepsDz = kLean && !kInner && std::is_same_v<Types, OneType<Bfloat16>>;
  enum { kMean, kRstd, kScale, kBias };
  enum { kSlope, kShift };

  ColumnNormBackward problem;

  struct Terms {
    Held centred;  // (x - mean) * rstd
    Held dz;
    Real row_scale;
  };

  // Spares the channel's team a second load of its scale.
  struct WithScale {
    const ColumnNormBackward& problem;
    Real scale;

    JAXNORM_DEVICE Summary close_channel(int64_t outer, int64_t channel, Summary sums,
                                         bool stores) const {
      return problem.close_channel(outer, channel, sums, stores, scale);
    }
  };

  template <typename Slab>
  JAXNORM_DEVICE void operator()(Slab& slab) const {
    const ColumnInput& in = problem.in;
    ChannelOperands<Real> operands;
    if (slab.has_channel()) operands = {in, slab.outer(), slab.channel(), slab.group()};
    const RowAffine<Real, kInner> affine(in, slab);
    ChannelLine<Real> channel;
    const auto numbers = slab.spread([&] {
      channel = {in, operands};
      return array_of(channel.mean, channel.rstd, channel.scale, channel.bias);
    });
    const auto spread_line = [&](Summary sums) {
      return slab.spread([&] {
        const NormGradientLine<Real> line = problem.line_of<!kLean>(
            slab.outer(), slab.group(), channel, sums, slab.group_count().reciprocal);
        return array_of(line.slope, line.shift);
      });
    };

    const auto terms_of = [&]<typename Function>(auto row, Function function) {
      Terms terms{row.read(kX), kLean || problem.dy ? row.read(kDy) : Held{},
                  kInner ? affine.scale(row.index()) : 1};
      unrolled<kVector>([&](int e) {
        terms.centred[e] = (terms.centred[e] - numbers[kMean][e]) * numbers[kRstd][e];
      });
      if constexpr (!std::is_same_v<Function, Identity>) {
        Held z;
        unrolled<kVector>([&](int e) {
          z[e] = fma(terms.centred[e], kInner ? 1 : numbers[kScale][e], numbers[kBias][e]);
        });
        if (kInner) {
          const Real bias = affine.bias(row.index());
          unrolled<kVector>([&](int e) { z[e] = fma(z[e], terms.row_scale, bias); });
        } else if (!kLean) {
          rarely(bool{in.shortcut}, [&] {
            const Held shortcut = row.read(kShortcut);
            unrolled<kVector>([&](int e) { z[e] += shortcut[e]; });
          });
        }
        unrolled<kVector>([&](int e) { terms.dz[e] = function.pull_back(z[e], terms.dz[e]); });
      }
      return terms;
    };
    const auto write = [&](auto row, Terms terms, const PerColumn<Held, 2>& line) {
      if (!kInner && !kLean && __builtin_expect(bool{problem.dshortcut}, false))
        row.write(problem.dshortcut, terms.dz);
      if (!kLean && !problem.dx) return;
      unrolled<kVector>([&](int e) {
        const Real factor = numbers[kRstd][e] * (kInner ? terms.row_scale : numbers[kScale][e]);
        const Real rest = fma(terms.centred[e], line[kSlope][e], line[kShift][e]);
        terms.dz[e] = fma(terms.dz[e], factor, rest);
      });
      row.write(problem.dx, terms.dz);
    };

    Summary sums;
    if (kInner || kLean || problem.summarizes()) {
      const auto of_part = [&] {
        // With given statistics, nothing has to wait for the sums.
        const bool writes = !kInner && !kLean && in.is_given() && (problem.dx || problem.dshortcut);
        const PerColumn<Held, 2> line = writes ? spread_line({}) : PerColumn<Held, 2>{};
        PerColumn<Summary, kVector> each{};
        Activations<Math<Real>>::with(in.activation, [&]<typename Function>(Function function) {
          slab.for_rows([&](auto row) {
            const Terms terms = terms_of(row, function);
            if constexpr (kKeepsDz && !std::is_same_v<Function, Identity>)
              row.replace(kDy, terms.dz);
            unrolled<kVector>([&](int e) {
              const Real g = terms.dz[e] * terms.row_scale;
              each[e] = {each[e].g + g, fma(g, terms.centred[e], each[e].g_normalised)};
            });
            if (__builtin_expect(writes, false)) write(row, terms, line);
          });
        });
        const Summary pooled = slab.pool(each);
        return Summary{pooled.g, fma(channel.shift, pooled.g, pooled.g_normalised)};
      };
      if (!slab.summarize(WithScale{problem, channel.scale}, sums, of_part)) return;
      if (!kLean && !problem.applies()) return;
    }

    const PerColumn<Held, 2> line = spread_line(sums);
    const auto row_sums = slab.row_sums();
    Activations<Math<Real>>::with(kKeepsDz ? Activation::kNone : in.activation, [&](auto function) {
      slab.for_rows([&](auto row) {
        const Terms terms = terms_of(row, function);
        if (kInner && slab.sums_rows()) {
          Real dscale = 0, dbias = 0;
          unrolled<kVector>([&](int e) {
            dscale = fma(terms.dz[e], terms.centred[e] + numbers[kBias][e], dscale);
            dbias += terms.dz[e];
          });
          row_sums.add(row, dscale, dbias);
        }
        write(row, terms, line);
      });
    });
    if (kInner && slab.sums_rows()) row_sums.finish();
  }
};

template <typename Types, int kColumns, bool kLean>
using ByChannel = ColumnNormBackwardOp<Types, kColumns, kLean, false>;
template <typename Types, int kColumns, bool kLean>
using ByRow = ColumnNormBackwardOp<Types, kColumns, kLean, true>;

}  // namespace

void run(const ColumnNormBackward& norm, Workspace workspace, Stream stream) {
  if (try_row_moments_backward(norm, workspace, stream)) return;
  const Buffer streams[] = {norm.in.x, norm.dy, norm.in.shortcut};
  const Buffer results[] = {norm.dx, norm.dshortcut};
  const Buffer row_sums[] = {norm.dscale, norm.dbias};
  const ColumnJob job{.layout = norm.in.layout,
                      .streams = streams,
                      .results = results,
                      .summarizes = norm.summarizes(),
                      .applies = norm.applies(),
                      .is_usual = norm.dy && norm.dx && !norm.in.shortcut && !norm.dshortcut &&
                                  !norm.dmean && !norm.dvariance,
                      .has_row_numbers = norm.in.is_inner(),
                      .row_sums = {row_sums, norm.in.is_inner() ? 2u : 0u}};
  norm.in.is_inner() ? run_columns<ByRow>(norm, job, workspace, stream)
                     : run_columns<ByChannel>(norm, job, workspace, stream);
}

}  // namespace jaxnorm::gpu
