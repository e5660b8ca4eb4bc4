// Gated activations, as the back ends receive them. Every buffer has been checked.
#pragma once

#include "common/activation.h"
#include "common/row_layout.h"

namespace jaxnorm {

// y = activation(x + x_bias) * (up + up_bias)
struct Gate {
  RowLayout layout;
  Buffer x;
  Buffer up;
  Parameter x_bias;
  Parameter up_bias;
  Activation activation = Activation::kNone;
};

struct GateForward {
  Gate gate;
  Buffer y;
};

struct GateBackward {
  enum Sum { kDxBias, kDupBias, kSums };

  Gate gate;
  Buffer dy;
  Buffer dx;
  Buffer dup;
  Buffer sums[kSums];  // Along the walked axis: (groups, width).
};

}  // namespace jaxnorm
