// RMS norm and a rotation, backward.
#include "cuda/ops/norm_backward.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/rotator.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct RotatedNormBackwardOp : NormGradient<Variant> {
  using Problem = RotatedNormBackward;
  enum { kX, kDy, kInputs };
  static constexpr RowTraits kTraits = rotating_traits<typename Variant::Types>(kMaxBlockThreads);

  Rotation rotation;

  JAXNORM_INLINE ParameterList<4> parameters() const {
    return {&this->norm.affine.scale, &this->norm.affine.bias, &rotation.cos, &rotation.sin};
  }

  template <FullRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    const auto [scale, bias, cos, sin] = ColumnParameter::all_of(*this);
    typename NormGradient<Variant>::template Walk<Rows> walk(*this, rows, scale, bias);
    const Rotator<Rows> rotator(rows, rotation, cos, sin);
    while (rows.next_row()) {
      // Before x is read, so that it and the partners are not in registers together.
      const auto dz = rotator.transposed(rows, rows.read(kDy));
      walk.pull_back(
          rows, [&] { return rows.read(kX); }, [&](auto) { return dz; },
          [&](const auto& dx) {
            if (this->norm.dx) rows.write(this->norm.dx, dx);
          });
    }
    walk.store_sums(rows);
  }
};

}  // namespace

void run(const RotatedNormBackward& fused, Workspace workspace, Stream stream) {
  const NormBackward& norm = fused.norm;
  const Buffer inputs[] = {norm.x, norm.dy};
  const RowJob job{.op = RowOp::kRotatedNormBackward,
                   .layout = norm.layout,
                   .dtype = norm.x.dtype,
                   .inputs = inputs,
                   .results = {&norm.dx, 1},
                   .sums = norm.sums,
                   .summaries = 1};
  with_rms_variant({norm.x, norm.dy}, [&]<typename Variant>(Variant) {
    run_rows(RotatedNormBackwardOp<Variant>{{norm, true}, fused.rotation}, job, workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
