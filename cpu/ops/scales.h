// A norm's factor: scale_offset + scale, or 1 without a scale.
#pragma once

#include "common/norm.h"
#include "cpu/engine/inputs.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
class Scales {
 public:
  Scales(const auto& walk, const Affine& affine)
      : columns_(walk, affine.scale, 1), offset_(affine.scale ? affine.scale_offset : 0) {}

  // The function from a place to its factors.
  JAXNORM_INLINE auto operator()(Tile tile) {
    return [scale = columns_(tile), offset = offset_](auto at) { return at(scale) + offset; };
  }

 private:
  Columns<Real> columns_;
  const Real offset_;
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
