// The signatures of the gated activations' targets.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

struct Halves {
  Buffer x;
  Buffer up;
};

Halves halves_of(const RowCall& call, Buffer packed) {
  if (!packed) return {};
  const int64_t half_bytes = call.layout().width * size_of(packed.dtype);
  const Buffer first{packed.data, packed.dtype, 2};
  const Buffer second{packed.as<char>() + half_bytes, packed.dtype, 2};
  return call.attribute<bool>("up_first") ? Halves{second, first} : Halves{first, second};
}

Gate read_gate(RowCall& call, Buffer packed) {
  if (packed) call.halve_rows();
  const auto [x, up] = packed ? halves_of(call, packed)
                              : Halves{call.operand("x", kFull, call.floats()),
                                       call.operand("up", kFull, call.floats())};
  Call::require(x && up, "x or up", "is missing");
  return {.layout = call.layout(),
          .x = x,
          .up = up,
          .x_bias = call.parameter("x_bias", call.floats()),
          .up_bias = call.parameter("up_bias", call.floats()),
          .activation = call.choice("activation", Activation::kLast)};
}

}  // namespace

GateForward read_gate_forward(RowCall& call) {
  const GateForward forward{.gate = read_gate(call, call.operand("packed", kFull, call.floats())),
                            .y = call.result("y", kFull, call.floats())};
  Call::require(bool{forward.y}, "y", "is missing");
  return forward;
}

GateBackward read_gate_backward(RowCall& call) {
  const Buffer packed = call.operand("packed", kFull, call.floats());
  const Buffer dpacked = packed ? call.result("dpacked", kFull, packed.dtype) : Buffer{};
  const Gate gate = read_gate(call, packed);
  const auto [dx, dup] = packed ? halves_of(call, dpacked)
                                : Halves{call.result("dx", kFull, gate.x.dtype),
                                         call.result("dup", kFull, gate.up.dtype)};
  const GateBackward backward{.gate = gate,
                              .dy = call.operand("dy", kFull, call.floats()),
                              .dx = dx,
                              .dup = dup,
                              .sums = {call.result("dx_bias", kColumnSums, call.real()),
                                       call.result("dup_bias", kColumnSums, call.real())}};
  Call::require(bool{backward.dy}, "dy", "is missing");
  return backward;
}

}  // namespace jaxnorm
