// The moments alone, of groups whose values are neighbours.
#include "cuda/engine/fold.cuh"
#include "cuda/engine/rows.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/pooled_moments.cuh"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

// For rows that a thread or a team can hold. It adds plain sums, where a fold merges whole moments.
template <typename StoredTypes>
struct HeldMomentsOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  enum { kX, kStreams };
  static constexpr int kMaxPacks = 4;
  static constexpr int kSoloPacks = max_packs<Types>(kMaxPacks, 2);
  static constexpr Direct kDirect = Direct::kBare;

  SavedStats stats;
  Buffer variance;
  Real epsilon;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    const RowWriter<Walk, Real, 4> writer(
        walk, {stats.mean.data, stats.correction.data, stats.rstd.data, variance.data});
    while (walk.next_row()) {
      const Moments<Real> moments = pooled_moments(walk, walk.read(kX), true, walk.pool_count());
      writer.write(walk,
                   {moments.mean, moments.correction, moments.rstd(epsilon), moments.variance()});
    }
  }
};

template <typename StoredTypes>
struct FoldedMomentsOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = Moments<Real>;

  ColumnNormForward problem;

  template <typename Held>
  JAXNORM_DEVICE void add(Summary& moments, Held& x, uint32_t inside) const {
    rarely(inside != Held::kEveryElement, [&] { x.mask(inside, 0); });
    const auto power_sums = [&](auto term) {
      PowerSums<Real> chain[2] = {};  // Two chains halve the latency.
      unrolled<Held::kSize>([&](int i) {
        const Real value = term(i);
        chain[i % 2] = {chain[i % 2].values + value, fma(value, value, chain[i % 2].squares)};
      });
      return merge(chain[0], chain[1]);
    };
    const Summary batch = measure_moments(
        true, Count<Real>(__popc(inside)), power_sums([&](int i) { return x[i]; }),
        [&](Real shrink, Real pivot) {
          return power_sums(
              [&](int i) { return opaque(inside) >> i & 1 ? fma(x[i], shrink, -pivot) : 0; });
        },
        [](bool in_doubt) { return in_doubt; });
    moments = moments.count == 0 ? batch : merge(moments, batch);
  }

  JAXNORM_DEVICE Unused look_up(int64_t) const { return Unused(); }

  JAXNORM_DEVICE void finish(int64_t row, Summary moments, Unused) const {
    problem.close_group(0, row, moments);
  }
};

}  // namespace

void run_row_moments(const ColumnNormForward& norm, Workspace workspace, Stream stream) {
  const ColumnLayout& columns = norm.in.layout;
  const RowLayout layout{.width = columns.members * columns.after,
                         .steps = columns.outer * columns.groups,
                         .step_stride = 1};
  const RowJob job{.layout = layout,
                   .arithmetic = arithmetic_type(norm.in.x.dtype),
                   .streams = {&norm.in.x, 1},
                   .summaries = 1,
                   .tuning = kReadOnlyTuning};
  const auto launch = [&]<typename Types>(Types) {
    const HeldMomentsOp<Types> held{norm.stats, norm.variance,
                                    static_cast<typename Types::Real>(norm.epsilon)};
    if (try_solo_rows(held, job, workspace, stream) || try_direct_rows(held, job, stream)) return;
    run_fold(FoldedMomentsOp<Types>{norm}, norm.in.x, layout.rows(), layout.width,
             fold_packs_for(columns.elements(), current_limits()), workspace, stream);
  };
  with_types({norm.in.x}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
