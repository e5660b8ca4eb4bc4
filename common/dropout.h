// Dropout and what is fused with it, as the back ends receive them. Every buffer has been checked.
// docs/dropout.md defines the mask, which may never change.
#pragma once

#include "common/activation.h"
#include "common/row_layout.h"

namespace jaxnorm {

// One call of Philox serves this many elements, with 16 bits each.
inline constexpr int kDrawSize = 8;

// 64-bit numbers on the device, stored as pairs of words, the low one first.
struct WideNumbers {
  const uint32_t* words;

  JAXNORM_INLINE int64_t operator[](int i) const {
    return words[2 * i] | uint64_t{words[2 * i + 1]} << 32;
  }
};

struct Dropout {
  // An element's index in the whole mask is the origin, plus each coordinate times its stride.
  // Strides of groups come innermost first. That of columns is 1, or 0 for one draw for the row.
  enum Numbering { kOrigin, kColumnStride, kStepStride, kGroupStrides };

  Parameter key;  // Two words or four. Without a key, nothing is dropped.
  bool key_is_long = false;
  WideNumbers numbering;
  Parameter rate;  // In the arithmetic's type. When absent, `fixed_rate` holds.
  double fixed_rate = 0;
  bool upscale = true;
};

// What a Dropout comes to for the rows of one group.
template <typename Real>
struct GroupDropout {
  uint32_t key[4] = {};    // Philox's key, then the upper half of its counter.
  uint32_t threshold = 0;  // A value is kept if its 16 bits are at least this.
  Real factor;             // For the values that are kept.
  int64_t origin = 0;
  int64_t step_stride = 0;
  bool by_column = false;

  template <typename Index>
  JAXNORM_INLINE GroupDropout(const Dropout& dropout, const RowLayout& layout, Index group) {
    const Real rate = dropout.rate
                          ? dropout.rate.as<Real>()[layout.offset(group, dropout.rate.strides)]
                          : static_cast<Real>(dropout.fixed_rate);
    factor = dropout.upscale ? 1 : 1 - rate;
    if (!dropout.key) return;

    const uint32_t* words = dropout.key.as<uint32_t>() + layout.offset(group, dropout.key.strides);
    key[0] = words[0];
    key[1] = words[1];
    if (dropout.key_is_long) {
      key[2] = words[2];
      key[3] = words[3];
    }
    const WideNumbers& numbering = dropout.numbering;
    const WideNumbers group_strides{numbering.words + 2 * Dropout::kGroupStrides};
    origin = numbering[Dropout::kOrigin] + layout.offset(group, group_strides);
    step_stride = numbering[Dropout::kStepStride];
    by_column = numbering[Dropout::kColumnStride] != 0;

    constexpr float kRounder = 0x1p23f;  // Adding it rounds to a whole number, ties to even.
    const float share = rate > 0 ? lesser(static_cast<float>(rate), 1.0f) : 0;
    threshold = static_cast<uint32_t>((share * 65536 + kRounder) - kRounder);
    factor = dropout.upscale && rate < 1 ? 1 / (1 - rate) : 1;
  }
};

// gate * dropout(activation(x + bias))
struct Branch {
  Buffer x;  // Going backward, only if the activation or the gate's gradient needs it.
  Parameter bias;
  Parameter gate;
  Activation activation = Activation::kNone;
  Dropout dropout;
};

// total = residual + branch
struct DropoutForward {
  RowLayout layout;
  Branch branch;
  Buffer residual;
  Buffer total;
};

struct DropoutBackward {
  enum Sum { kDbias, kDgate, kSums };

  RowLayout layout;
  Branch branch;
  Buffer dtotal;
  Buffer dx;
  Buffer sums[kSums];  // Along the walked axis: (groups, width).
};

}  // namespace jaxnorm
