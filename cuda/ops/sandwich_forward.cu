// RMS norm, residual and RMS norm, forward.
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct SandwichForwardOp {
  using Problem = SandwichForward;
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Summaries = std::tuple<Moments<Real>, Moments<Real>>;
  enum { kX, kResidual, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(3, 2),
                                     .tiled_packs = max_packs<Types>(2, 2),
                                     .quads = false};

  Normalizer<Variant> inner, outer;
  Buffer total;

  JAXNORM_INLINE ParameterList<4> parameters() const {
    return {&inner.norm.affine.scale, &inner.norm.affine.bias, &outer.norm.affine.scale,
            &outer.norm.affine.bias};
  }

  template <BasicRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    const auto [inner_scale, inner_bias, outer_scale, outer_bias] = ColumnParameter::all_of(*this);
    inner.template prepare<0>(rows, inner_scale, inner_bias,
                              [&, scale = outer_scale, bias = outer_bias](auto normalize_x) {
                                outer.template prepare<1>(
                                    rows, scale, bias, [&](auto normalize_total) {
                                      walk(rows, normalize_x, normalize_total);
                                    });
                              });
  }

  template <BasicRows Rows, typename Inner, typename Outer>
  JAXNORM_DEVICE void walk(Rows& rows, Inner normalize_x, Outer normalize_total) const {
    using Fragment = typename Rows::Fragment;
    const auto write_y = [&](const Fragment& y) {
      if (outer.norm.y) rows.write(outer.norm.y, y);
    };
    while (rows.next_row()) {
      Fragment x = rows.read(kX);
      normalize_x(x, [&](Fragment& sum) {
        const Fragment residual = rows.read(kResidual);
        unrolled<Fragment::kSize>([&](int i) { sum[i] += residual[i]; });
        if (total) rows.write(total, sum);
        Fragment rounded = sum.template rounded<Types>(outer.norm.x.dtype);
        normalize_total(rounded, write_y);
      });
    }
  }
};

}  // namespace

void run(const SandwichForward& fused, Workspace workspace, Stream stream) {
  const NormForward &inner = fused.inner, &outer = fused.outer;
  const Buffer inputs[] = {inner.x, outer.x}, results[] = {fused.total, outer.y};
  const RowJob job{.op = RowOp::kSandwichForward,
                   .layout = inner.layout,
                   .dtype = inner.x.dtype,
                   .inputs = inputs,
                   .results = results,
                   .summaries = 2};
  with_rms_variant({inner.x, outer.x, outer.y}, [&]<typename Variant>(Variant) {
    using Norm = Normalizer<Variant>;
    run_rows(SandwichForwardOp<Variant>{Norm(inner), Norm(outer), fused.total}, job, workspace,
             stream);
  });
}

}  // namespace jaxnorm::gpu
