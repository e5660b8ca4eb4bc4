// The moments of a tile that is in the caches.
#pragma once

#include "common/moments.h"
#include "cpu/core/loops.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
JAXNORM_INLINE Moments<Real> tile_moments(const Real* x, int size, bool centered) {
  const auto power_sums = [&](auto term) {
    const auto sums = sum_two<Real>(size, [&](auto at, auto& values, auto& squares) {
      const Vector<Real> value = term(at);
      values += value;
      squares += value * value;
    });
    return PowerSums<Real>{sums.first, sums.second};
  };
  return measure_moments(
      centered, Count<Real>(size), power_sums([&](auto at) { return at(x); }),
      [&](Real shrink, Real pivot) {
        return power_sums([&](auto at) { return at.inside(at(x) * shrink - pivot); });
      },
      [](bool in_doubt) { return in_doubt; });
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
