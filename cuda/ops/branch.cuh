// gate * dropout(activation(x + bias)), forward and backward: dropout's whole work, and the load
// and the emit of the fused residual norms.
#pragma once

#include "cuda/engine/walk.cuh"
#include "cuda/ops/mask.cuh"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {

// What a kernel is compiled to handle. A part that it leaves out costs no registers.
enum BranchPart : unsigned { kBias = 1, kGate = 2, kActivation = 4, kMask = 8, kGateGradient = 16 };
inline constexpr unsigned kEveryPart = 31;
// Models with layer norm usually have biases and dropout. Those with RMS norm have neither.
inline constexpr unsigned kUsualLayerParts = kBias | kMask;

inline unsigned parts_of(const Branch& branch) {
  const Dropout& dropout = branch.dropout;
  const bool scales = dropout.key || !dropout.upscale;
  return (branch.bias ? kBias : 0) | (branch.gate ? kGate : 0) | (scales ? kMask : 0) |
         (branch.activation != Activation::kNone ? kActivation : 0);
}

inline unsigned parts_of(const DropoutBackward& add) {
  return parts_of(add.branch) | (add.sums[DropoutBackward::kDbias] ? kBias : 0) |
         (add.sums[DropoutBackward::kDgate] ? kGateGradient : 0);
}

template <unsigned kParts, typename Walk>
class BranchValue {
  using Held = typename Walk::Held;
  using Real = typename Walk::Real;

 public:
  JAXNORM_DEVICE BranchValue(const Walk& walk, const Branch& branch)
      : activation_(branch.activation),
        mask_(walk, branch.dropout),
        bias_(columns_if<kHasBias>(walk, branch.bias)),
        gate_(gate_of(walk, branch)) {}

  // Once for each row: `total` plus the branch. Outside the row, zeros stay zeros.
  JAXNORM_DEVICE Held add_to(Held total, Held x) {
    if (kParts & kBias) unrolled<Held::kSize>([&](int i) { x[i] += bias_[i]; });
    if (kParts & kActivation) {
      Activations<Math<Real>>::with(activation_, [&](auto function) {
        unrolled<Held::kSize>([&](int i) { x[i] = function.value(x[i]); });
      });
    }
    if (kParts & kGate) unrolled<Held::kSize>([&](int i) { x[i] *= gate_[i]; });
    if constexpr ((kParts & kMask) != 0) {
      mask_.next_row();
      mask_.for_elements([&](int i, bool is_kept) {
        if (is_kept) total[i] = fma(x[i], mask_.factor(), total[i]);
      });
    } else {
      unrolled<Held::kSize>([&](int i) { total[i] += x[i]; });
    }
    return total;
  }

 private:
  static constexpr bool kHasBias = kParts & kBias;

  JAXNORM_DEVICE static Held gate_of(const Walk& walk, const Branch& branch) {
    if constexpr ((kParts & kGate) != 0) return walk.factors(branch.gate);
    return {};
  }

  Activation activation_;
  std::conditional_t<(kParts & kMask) != 0, Mask<Walk>, Unused> mask_;
  decltype(columns_if<kHasBias>(std::declval<Walk>(), {})) bias_;
  Held gate_;
};

// x is stream kX, and the column sums are numbered from kFirstSum.
template <unsigned kParts, int kX, int kFirstSum, typename Walk>
class BranchGradient {
  using Held = typename Walk::Held;
  using Real = typename Walk::Real;
  static_assert(kParts & kMask || !(kParts & kGateGradient));
  static constexpr bool kReadsX = kParts & (kActivation | kGateGradient);

 public:
  JAXNORM_DEVICE BranchGradient(const Walk& walk, const DropoutBackward& add)
      : add_(add),
        mask_(walk, add.branch.dropout),
        bias_(kReadsX ? walk.columns(add.branch.bias) : Held{}),
        gate_(kParts & kGate ? walk.factors(add.branch.gate) : Held{}) {}

  // Once for each row, with the cotangent of the total.
  JAXNORM_DEVICE void emit(const Walk& walk, Held d) {
    Held dgate{};
    if (kReadsX && (!(kParts & kGateGradient) || add_.branch.x)) {
      Held z = walk.read(kX);
      unrolled<Held::kSize>([&](int i) { z[i] += bias_[i]; });
      const Activation activation =
          kParts & kActivation ? add_.branch.activation : Activation::kNone;
      Activations<Math<Real>>::with(activation, [&](auto function) {
        unrolled<Held::kSize>([&](int i) {
          if (kParts & kGateGradient) dgate[i] = d[i] * function.value(z[i]);
          d[i] = function.pull_back(z[i], d[i]);
        });
      });
    }
    if (kParts & kGate) unrolled<Held::kSize>([&](int i) { d[i] *= gate_[i]; });
    if (kParts & kMask) {  // Last, because a dropped x may be NaN.
      mask_.next_row();
      mask_.for_elements([&](int i, bool is_kept) {
        d[i] = is_kept ? d[i] * mask_.factor() : 0;
        if (kParts & kGateGradient && is_kept) dgate_[i] = fma(dgate[i], mask_.factor(), dgate_[i]);
      });
    }
    if (kParts & kBias) unrolled<Held::kSize>([&](int i) { dbias_[i] += d[i]; });
    if (add_.dx) walk.write(add_.dx, d);
  }

  JAXNORM_DEVICE void store_sums(const Walk& walk) const {
    if (kParts & kBias) walk.store_sum(kFirstSum + DropoutBackward::kDbias, dbias_);
    if (kParts & kGateGradient) walk.store_sum(kFirstSum + DropoutBackward::kDgate, dgate_);
  }

 private:
  const DropoutBackward& add_;
  Mask<Walk> mask_;
  Held bias_;
  Held gate_;
  Held dbias_{};
  Held dgate_{};
};

}  // namespace jaxnorm::gpu
