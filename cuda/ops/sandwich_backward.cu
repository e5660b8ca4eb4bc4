// RMS norm, residual and RMS norm, backward.
#include "cuda/ops/norm_backward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct SandwichBackwardOp {
  using Problem = SandwichBackward;
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Norm = NormGradient<Variant>;
  using Summaries = std::tuple<typename Norm::Sums, typename Norm::Sums>;
  enum { kTotal, kDy, kX, kDtotal, kInputs };
  static constexpr RowTraits kTraits{
      .types = Types::kClass, .max_packs = max_packs<Types>(2, 1), .quads = false};

  Norm inner, outer;
  bool has_dtotal;

  JAXNORM_INLINE ParameterList<4> parameters() const {
    return {&inner.norm.affine.scale, &inner.norm.affine.bias, &outer.norm.affine.scale,
            &outer.norm.affine.bias};
  }

  template <WalkingRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const auto [inner_scale, inner_bias, outer_scale, outer_bias] = ColumnParameter::all_of(*this);
    typename Norm::template Walk<Rows, 0, Problem::kOuterSums> of_total(outer, rows, outer_scale,
                                                                        outer_bias);
    typename Norm::template Walk<Rows, 1, Problem::kInnerSums> of_x(inner, rows, inner_scale,
                                                                    inner_bias);
    const auto write_dx = [&](const Fragment& dx) {
      if (inner.norm.dx) rows.write(inner.norm.dx, dx);
    };
    const auto through_residual = [&](Fragment& d) {
      if (has_dtotal) {
        const Fragment dtotal = rows.read(kDtotal);
        unrolled<Fragment::kSize>([&](int i) { d[i] += dtotal[i]; });
      }
      if (outer.norm.dx) rows.write(outer.norm.dx, d);
      of_x.pull_back(rows, [&] { return rows.read(kX); }, [&](auto) { return d; }, write_dx);
    };
    while (rows.next_row()) {
      of_total.pull_back(
          rows, [&] { return rows.read(kTotal); }, [&](auto) { return rows.read(kDy); },
          through_residual);
    }
    of_total.store_sums(rows);
    of_x.store_sums(rows);
  }
};

}  // namespace

void run(const SandwichBackward& fused, Workspace workspace, Stream stream) {
  const NormBackward &inner = fused.inner, &outer = fused.outer;
  const Buffer inputs[] = {outer.x, outer.dy, inner.x, fused.dtotal},
               results[] = {outer.dx, inner.dx};
  const auto sums = fused.sums();
  const RowJob job{.op = RowOp::kSandwichBackward,
                   .layout = inner.layout,
                   .dtype = inner.x.dtype,
                   .inputs = inputs,
                   .results = results,
                   .sums = sums,
                   .summaries = 2};
  with_rms_variant({outer.x, outer.dy, inner.x, fused.dtotal}, [&]<typename Variant>(Variant) {
    run_rows(SandwichBackwardOp<Variant>{{inner, true}, {outer, true}, bool{fused.dtotal}}, job,
             workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
