// What both directions of a norm share: their compiled variants, and the affine step.
#pragma once

#include "common/norm.h"
#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// With 16-bit types a row's arithmetic nearly fills the time that its bytes take, so the usual
// calls get kernels with no run-time choices. Everything else takes the general kernel, which at
// float32's bytes has time to spare.
enum class NormKind { kLayer, kRms, kGeneral };

template <typename StoredTypes, NormKind kKind>
struct NormVariant {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  static constexpr bool kGeneral = kKind == NormKind::kGeneral;
  static constexpr bool kHasBias = kKind != NormKind::kRms;

  JAXNORM_DEVICE static bool centered(bool asked) {
    return kGeneral ? asked : kKind == NormKind::kLayer;
  }
};

// Calls `body` with the variant for a call. `plain` says that the direction's own options allow a
// specialised one.
template <typename Norm, typename Body>
void with_norm_variant(const Norm& norm, bool plain, Body body) {
  const auto specialised = [&]<typename T>(T) {
    norm.centered ? body(NormVariant<OneType<T>, NormKind::kLayer>{})
                  : body(NormVariant<OneType<T>, NormKind::kRms>{});
  };
  plain &= norm.affine.activation == Activation::kNone && (norm.centered || !norm.affine.bias);
  if (plain && norm.x.dtype == Dtype::kBfloat16) {
    specialised(Bfloat16{});
  } else if (plain && norm.x.dtype == Dtype::kFloat16) {
    specialised(Float16{});
  } else if (norm.x.dtype == Dtype::kFloat64) {
    body(NormVariant<AnyType<double>, NormKind::kGeneral>{});
  } else {
    body(NormVariant<AnyType<float>, NormKind::kGeneral>{});
  }
}

// scale_offset + scale, or 1.
template <typename Real, typename Walk>
JAXNORM_DEVICE auto scale_columns(const Walk& walk, const Affine& affine) {
  auto scale = walk.columns(affine.scale, 1);
  if (affine.scale && affine.scale_offset != 0) {
    const Real offset = affine.scale_offset;
    unrolled<Walk::Held::kSize>([&](int i) { scale[i] += offset; });
  }
  return scale;
}

}  // namespace jaxnorm::gpu
