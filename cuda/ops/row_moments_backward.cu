// The gradient of the moments of rows.
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct MomentsBackwardOp {
  using Problem = ColumnNormBackward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(4, 2),
                                     .thread_per_row_packs = max_packs<Types>(3, 2),
                                     .masks_overhang = true};

  Buffer mean, correction, rstd, dshift, dstretch, dx;

  template <WalkingRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    RowReader<Rows, Real, 4> saved(rows, {mean.data, correction.data, dshift.data, dstretch.data});
    RowReader<Rows, Real, 1> scales(rows, {rstd.data});
    while (rows.next_row()) {
      const auto numbers = saved.read(rows);
      Real slope = numbers[3], shift = fma(-numbers[1], slope, numbers[2]);
      auto d = rows.read(kX);
      // Halved, because x - mean may overflow.
      unrolled<Rows::Fragment::kSize>([&](int i) { d[i] = fma(d[i], Real{0.5}, numbers[0] / -2); });
      rarely(rstd || !dstretch, [&] {
        // Without dstretch, an infinite x must not reach dx, even times 0.
        const Real scale = rstd ? scales.read(rows)[0] : 1;
        unrolled<Rows::Fragment::kSize>([&](int i) { d[i] = dstretch ? d[i] * scale : 0; });
        slope *= scale;
        shift = fma(dstretch ? -numbers[1] * scale : 0, slope, numbers[2] * scale);
      });
      unrolled<Rows::Fragment::kSize>([&](int i) { d[i] = fma(d[i], 2 * slope, shift); });
      rows.write(dx, d);
    }
  }
};

}  // namespace

bool is_of_row_moments(const ColumnNormBackward& norm) {
  return norm.dx && !norm.reduces() && !norm.dy && !norm.dshortcut && !norm.dmean &&
         !norm.dvariance && norm.in.layout.outer == 1 && norm.in.layout.before == 1;
}

void run_row_moments_backward(const ColumnNormBackward& norm, Workspace workspace, Stream stream) {
  const ColumnInput& in = norm.in;
  const ColumnLayout& columns = in.layout;
  const RowLayout layout{
      .width = columns.members * columns.after, .steps = columns.groups, .step_stride = 1};
  const RowJob job{.op = RowOp::kMomentsBackward,
                   .layout = layout,
                   .dtype = in.x.dtype,
                   .inputs = {&in.x, 1},
                   .results = {&norm.dx, 1}};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(MomentsBackwardOp<Types>{in.mean, in.correction, in.rstd, norm.dshift, norm.dstretch,
                                      norm.dx},
             job, workspace, stream);
  };
  with_types({in.x, norm.dx}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
