// The moments alone, of groups whose values are neighbours.
#include "cuda/ops/fragment_moments.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

// For rows that a thread or a team can hold. It adds plain sums, where the reduction merges whole
// moments.
template <typename StoredTypes>
struct FragmentMomentsOp {
  using Problem = ColumnNormForward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .thread_per_row_packs = max_packs<Types>(kMaxPacks, 2),
                                     .direct = Direct::kWithoutParameters,
                                     .only_reduces = true};

  SavedStats stats;
  Buffer variance;
  Real epsilon;

  template <BasicRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    const RowWriter<Rows, Real, 4> writer(
        rows, {stats.mean.data, stats.correction.data, stats.rstd.data, variance.data});
    while (rows.next_row()) {
      const Moments<Real> moments =
          fragment_moments(rows, rows.read(kX), true, rows.cluster_count());
      writer.write(rows,
                   {moments.mean, moments.correction, moments.rstd(epsilon), moments.variance()});
    }
  }
};

template <typename StoredTypes>
struct MomentsReduction {
  using Problem = ColumnNormForward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = Moments<Real>;
  enum { kX, kInputs };

  ColumnNormForward problem;

  template <typename Fragment>
  JAXNORM_DEVICE void add(Summary& moments, uint32_t inside, Fragment x) const {
    rarely(inside != Fragment::kEveryElement, [&] { x.mask(inside, 0); });
    const auto power_sums = [&](auto term) {
      PowerSums<Real> chain[2] = {};  // Two chains halve the latency.
      unrolled<Fragment::kSize>([&](int i) {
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
  const RowJob job{.op = RowOp::kMomentsForward,
                   .layout = layout,
                   .dtype = norm.in.x.dtype,
                   .inputs = {&norm.in.x, 1},
                   .summaries = 1};
  const auto launch = [&]<typename Types>(Types) {
    const FragmentMomentsOp<Types> held{norm.stats, norm.variance,
                                        static_cast<typename Types::Real>(norm.epsilon)};
    reduce_rows(held, MomentsReduction<Types>{norm}, job, workspace, stream);
  };
  with_types({norm.in.x}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
