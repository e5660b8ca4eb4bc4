// RMS norm and a rotation, forward.
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/rotator.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct RotatedNormForwardOp : Normalizer<Variant> {
  using Problem = RotatedNormForward;
  enum { kX, kInputs };
  static constexpr RowTraits kTraits = rotating_traits<typename Variant::Types>(640);

  Rotation rotation;

  JAXNORM_INLINE ParameterList<4> parameters() const {
    return {&this->norm.affine.scale, &this->norm.affine.bias, &rotation.cos, &rotation.sin};
  }

  template <FullRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    const auto [scale, bias, cos, sin] = ColumnParameter::all_of(*this);
    Rotator<Rows> rotator(rows, rotation, cos, sin);
    rotator.take_in(rows, rows.factors(scale, this->scale_offset));
    this->prepare_with(rows, Unused(), Unused(), [&](auto normalize) {
      while (rows.next_row()) {
        auto x = rows.read(kX);
        normalize(x, [&](const auto& z) {
          if (this->norm.y) rows.write(this->norm.y, rotator.rotated(rows, z));
        });
      }
    });
  }
};

}  // namespace

void run(const RotatedNormForward& fused, Workspace workspace, Stream stream) {
  const NormForward& norm = fused.norm;
  const RowJob job{.op = RowOp::kRotatedNormForward,
                   .layout = norm.layout,
                   .dtype = norm.x.dtype,
                   .inputs = {&norm.x, 1},
                   .results = {&norm.y, 1},
                   .summaries = 1};
  with_rms_variant({norm.x, norm.y}, [&]<typename Variant>(Variant) {
    run_rows(RotatedNormForwardOp<Variant>{Normalizer<Variant>(norm), fused.rotation}, job,
             workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
