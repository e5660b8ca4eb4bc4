// RMS norm with a gate, a rotation or a second norm, as the back ends receive them. Every buffer
// has been checked. These norms have a scale, and no bias, activation or quantisation.
#pragma once

#include "common/norm.h"

namespace jaxnorm {

// y = norm(x) * activation(values), or if it is first, norm(x * activation(values)).
struct NormGate {
  Buffer values;
  Activation activation = Activation::kNone;
  bool is_first = false;
};

struct GatedNormForward {
  NormForward norm;
  NormGate gate;
};

struct GatedNormBackward {
  NormBackward norm;
  NormGate gate;
  Buffer dgate;
};

// y = z * cos + partner(z) * sin, where z is the norm's result. Both tables are as wide as the row,
// and beyond the pairs they hold 1 and 0. For a rotation, `sin` is negated in the first column of
// each pair. The transpose is dz = dy * cos + partner(dy * sin).
struct Rotation {
  // On every card, one team holds a row of this width.
  static constexpr int kWidestRow = 512;

  Parameter cos;
  Parameter sin;
  int pairs = 0;
  bool interleaved = false;  // Whether a pair is (2i, 2i + 1), or (i, i + pairs).
};

struct RotatedNormForward {
  NormForward norm;
  Rotation rotation;
};

struct RotatedNormBackward {
  NormBackward norm;
  Rotation rotation;
};

// total = residual + inner(x), rounded to the residual's type, and y = outer(total).
struct SandwichForward {
  NormForward inner;
  NormForward outer;  // Its x is the residual.
  Buffer total;
};

struct SandwichBackward {
  NormBackward inner;
  NormBackward outer;  // Its x is the total, and its dx the residual's gradient.
  Buffer dtotal;

  // Where each norm's column sums start in `sums()`.
  enum { kOuterSums = 0, kInnerSums = NormBackward::kSums };

  JAXNORM_INLINE std::array<Buffer, 4> sums() const {
    return {outer.sums[0], outer.sums[1], inner.sums[0], inner.sums[1]};
  }
};

}  // namespace jaxnorm
