// Two sums along each row of a slab, in its last pass. Each slab stores its own part of them.
#pragma once

#include "cuda/columns/slab_rows.cuh"

namespace jaxnorm::gpu {

// With kResident, threads leave their terms where the row was, and the block adds them at the end.
// Otherwise a row's lanes, which are 2, 4, 8, ... of one warp, add them at once.
template <typename Real, bool kResident>
class RowSums {
  struct alignas(2 * sizeof(Real)) Pair {
    Real first, second;
  };

 public:
  JAXNORM_DEVICE RowSums(const SlabLaunch& launch, const SlabPlace& place, bool is_live,
                         const void* slots)
      : launch_(launch),
        place_(place),
        slots_(static_cast<const uint4*>(slots)),
        start_((int64_t{place.outer} * launch.plan.slabs + place.slab) * launch.layout.before),
        is_live_(is_live) {}

  // After the last read of `row`.
  template <typename Row>
  JAXNORM_DEVICE void add(const Row& row, Real first, Real second) const {
    if (!is_live_) first = second = 0;
    if constexpr (kResident) {
      row.leave(Pair{first, second});
    } else {
      // Even lanes take the first sum, odd lanes the second.
      const int lanes = launch_.plan.lanes, lane = threadIdx.x & (lanes - 1);
      const bool odd = lane % 2;
      Real sum = (odd ? second : first) + shuffle_xor_among(odd ? first : second, 1, lanes);
#pragma unroll
      for (int distance = 2; distance < kWarpSize; distance *= 2) {
        if (distance < lanes) sum += shuffle_xor_among(sum, distance, lanes);
      }
      if (lane < 2) store(odd ? launch_.row_sums[1] : launch_.row_sums[0], row.index(), sum);
    }
  }

  // By the whole block.
  JAXNORM_DEVICE void finish() const {
    if constexpr (kResident) {
      const SlabPlan& plan = launch_.plan;
      sync_block();
#pragma unroll 1
      for (int row = threadIdx.x; row < place_.rows; row += plan.threads) {
        const uint4* terms = slots_ + row / launch_.by_row_lanes * plan.threads +
                             row % launch_.by_row_lanes * plan.lanes;
        Pair sums{};
#pragma unroll 4
        for (int lane = 0; lane < plan.lanes; ++lane) {
          // Each row starts at another lane, which spreads the banks.
          const Pair pair =
              *reinterpret_cast<const Pair*>(terms + ((lane + row) & (plan.lanes - 1)));
          sums = {sums.first + pair.first, sums.second + pair.second};
        }
        store(launch_.row_sums[0], place_.first_row + row, sums.first);
        store(launch_.row_sums[1], place_.first_row + row, sums.second);
      }
    }
  }

 private:
  JAXNORM_DEVICE void store(void* sums, int row, Real sum) const {
    if (sums) store_global(static_cast<Real*>(sums) + start_ + row, sum);
  }

  const SlabLaunch& launch_;
  const SlabPlace& place_;
  const uint4* slots_;
  int64_t start_;
  bool is_live_;
};

}  // namespace jaxnorm::gpu
