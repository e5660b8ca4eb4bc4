// Reductions over a team: a power of two of a warp's lanes, or a whole block.
#pragma once

#include <type_traits>

#include "cuda/core/limits.h"
#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {

// Merges over aligned runs of `lanes` lanes, rounded up to a power of two. The lower lane's value
// always comes first, so that every lane ends with the same bits whatever `merge` does.
template <typename T>
JAXNORM_DEVICE T merge_lanes(T value, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const T other = shuffle_xor(value, distance);
    const bool upper = threadIdx.x & distance;
    value = merge(upper ? other : value, upper ? value : other);
  }
  return value;
}

// The same for runs of any power of two of a block's threads, of which only the first gets the
// result. The whole block calls it, at most once.
template <typename T>
JAXNORM_DEVICE T merge_threads(T value, int threads) {
  value = merge_lanes(value, lesser(threads, kWarpSize));
  if (threads <= kWarpSize) return value;
  alignas(T) __shared__ char storage[kMaxBlockThreads / kWarpSize * sizeof(T)];
  T* const of_warp = reinterpret_cast<T*>(storage) + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize, warps = threads / kWarpSize;
  if (lane == 0) *of_warp = value;
  sync_block();
  return threadIdx.x % threads < kWarpSize ? merge_lanes(of_warp[lane % warps], warps) : value;
}

// Every thread gets the result. All of a warp's teams call a reduction together.
template <typename Real>
class Team {
  static constexpr int kMaxWarps = kMaxBlockThreads / kWarpSize;

 public:
  // Double-buffered, so that a reduction needs only one barrier. Even lanes use a buffer's first
  // list, odd lanes its second. The places of warps that do not exist hold zeros.
  struct Storage {
    alignas(16) Real of_warp[2][2][kMaxWarps];
  };

  JAXNORM_DEVICE Team(int size, Storage& storage) : size_(size) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    Real* list = storage.of_warp[0][lane % 2];
    post_ = pin_shared(list + warp);
    gather_ = pin_shared(list + (size > 4 * kWarpSize ? lane / 2 * 4 % kMaxWarps : 0));
    if (warp == 0 && lane < 2 * kMaxWarps && lane / 2 * kWarpSize >= size) {
      list[lane / 2] = list[lane / 2 + kSide] = 0;
    }
  }

  JAXNORM_DEVICE Real sum(Real value) { return sum_same_parity(value + shuffle_xor(value, 1)); }

  // Two sums for the price of one: even lanes take the first, odd lanes the second.
  JAXNORM_DEVICE void sum_both(Real& first, Real& second) {
    const bool odd = threadIdx.x % 2;
    const Real total =
        sum_same_parity((odd ? second : first) + shuffle_xor(odd ? first : second, 1));
    first = shuffle_in_run(total, 0, 2);
    second = shuffle_in_run(total, 1, 2);
  }

  // NaN wins.
  JAXNORM_DEVICE Real max(Real value) {
    // As integers of the same order, none of them below the zeros of absent warps.
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
    Bits bits = bits_as<Bits>(value);
    bits = value != value ? ~Bits{0} : bits & kSign ? ~bits : bits | kSign;
    // No warp_max may be conditional: CUDA 13.0's ptxas can give it the wrong predicate.
    const Bits of_warp = warp_max(bits);
    if (size_ < kWarpSize) {
#pragma unroll
      for (int distance = 1; distance < kWarpSize / 2; distance *= 2) {
        const Bits other = shuffle_xor(bits, distance);
        if (distance < size_) bits = greater(bits, other);
      }
    } else {
      bits = of_warp;
    }
    if (size_ > kWarpSize) {
      const Four four = exchange(bits_as<Real>(bits));
      bits = greater(greater(bits_as<Bits>(four.a), bits_as<Bits>(four.b)),
                     greater(bits_as<Bits>(four.c), bits_as<Bits>(four.d)));
      bits = warp_max(bits);
    }
    return bits_as<Real>(bits & kSign ? bits ^ kSign : ~bits);
  }

 private:
  static constexpr int kSide = 2 * kMaxWarps;

  struct alignas(16) Four {
    Real a, b, c, d;
  };

  // Posts a warp's value, and gives each lane those of four warps.
  JAXNORM_DEVICE Four exchange(Real value) {
    side_ ^= kSide;
    if (threadIdx.x % kWarpSize < 2) post_[side_] = value;
    sync_block();
    return *reinterpret_cast<const Four*>(gather_ + side_);
  }

  JAXNORM_DEVICE Real sum_same_parity(Real value) {
    static_assert(kMinTeam == 4);
    value += shuffle_xor(value, 2);
    if (size_ < kWarpSize) {
#pragma unroll
      for (int distance = 4; distance < kWarpSize / 2; distance *= 2) {
        const Real other = shuffle_xor(value, distance);
        if (distance < size_) value += other;
      }
      return value;
    }
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      value += shuffle_xor(value, distance);
    if (size_ == kWarpSize) return value;

    const Four four = exchange(value);
    value = (four.a + four.b) + (four.c + four.d);
    if (size_ > 4 * kWarpSize) {
#pragma unroll
      for (int distance = 2; distance < kMaxWarps / 2; distance *= 2) {
        value += shuffle_xor(value, distance);
      }
    }
    return value;
  }

  int size_;
  int side_ = 0;
  Real* post_;
  const Real* gather_;
};

}  // namespace jaxnorm::gpu
