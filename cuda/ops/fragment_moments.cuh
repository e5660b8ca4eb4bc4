// The moments of what a team or a cluster holds in registers. A cluster adds its tiles' plain sums:
// Chan's update would take more instructions than all the rest of a norm.
#pragma once

#include "common/moments.h"
#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// `x` is 0 outside the row.
template <typename Rows, typename Real, int kPacks>
JAXNORM_DEVICE Moments<Real> fragment_moments(Rows& rows, const Values<Real, kPacks>& x,
                                              bool centered, const Count<Real>& count) {
  const auto power_sums = [&](auto term) {
    PowerSums<Real> chain[2] = {};  // Two chains halve the latency.
    unrolled<kPacks * kPackSize>([&](int i) {
      const Real value = term(i);
      chain[i % 2] = {chain[i % 2].values + value, fma(value, value, chain[i % 2].squares)};
    });
    PowerSums<Real> sums{0, chain[0].squares + chain[1].squares};
    if (centered) {
      sums.values = chain[0].values + chain[1].values;
      rows.team().sum_both(sums.values, sums.squares);
    } else {
      sums.squares = rows.team().sum(sums.squares);
    }
    return rows.reduce_cluster(sums);
  };
  return measure_moments(
      centered, count, power_sums([&](int i) { return x[i]; }),
      [&](Real shrink, Real pivot) {
        const uint32_t inside = rows.inside();
        return power_sums([&](int i) { return inside >> i & 1 ? fma(x[i], shrink, -pivot) : 0; });
      },
      [](bool in_doubt) { return any_lane(in_doubt); });
}

}  // namespace jaxnorm::gpu
