// The gradient of the moments of rows.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct MomentsBackwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kStreams };
  static constexpr int kMaxPacks = max_packs<Types>(4, 2);
  static constexpr int kSoloPacks = max_packs<Types>(3, 2);
  static constexpr bool kMasksOverhang = true;  // Nothing is summed.

  Buffer mean, correction, dshift, dstretch, dx;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    RowReader<Walk, Real, 4> saved(walk, {mean.data, correction.data, dshift.data, dstretch.data});
    while (walk.next_row()) {
      const auto numbers = saved.read(walk);
      const Real slope = numbers[3], shift = fma(-numbers[1], slope, numbers[2]);
      auto d = walk.read(kX);
      unrolled<Walk::Held::kSize>([&](int i) { d[i] = fma(d[i] - numbers[0], slope, shift); });
      walk.write(dx, d);
    }
  }
};

}  // namespace

bool try_row_moments_backward(const ColumnNormBackward& norm, Workspace workspace, Stream stream) {
  const ColumnInput& in = norm.in;
  const ColumnLayout& columns = in.layout;
  const bool of_moments = norm.dx && !norm.summarizes() && !norm.dy && !norm.dshortcut &&
                          !norm.dmean && !norm.dvariance && !in.rstd;
  if (!of_moments || columns.outer != 1 || columns.before != 1) return false;

  const RowLayout layout{
      .width = columns.members * columns.after, .steps = columns.groups, .step_stride = 1};
  const RowJob job{.layout = layout,
                   .arithmetic = arithmetic_type(in.x.dtype),
                   .streams = {&in.x, 1},
                   .results = {&norm.dx, 1},
                   .sums = {},
                   .summaries = 0,
                   .tuning = kMomentsBackwardTuning};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(MomentsBackwardOp<Types>{in.mean, in.correction, norm.dshift, norm.dstretch, norm.dx},
             job, workspace, stream);
  };
  with_types({in.x, norm.dx}, true, launch, launch);
  return true;
}

}  // namespace jaxnorm::gpu
