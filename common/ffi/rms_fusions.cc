// The signatures of the targets for RMS norm with a gate, a rotation or a second norm.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

// What a call names one norm's arrays and attributes.
struct Names {
  std::string_view x, scale, scale_offset, epsilon, rstd, dx, dscale;
};

constexpr Names kOnly{"x", "scale", "scale_offset", "epsilon", "rstd", "dx", "dscale"};
constexpr Names kInner{"x", "x_scale", "x_scale_offset", "x_epsilon", "x_rstd", "dx", "dx_scale"};

Buffer required(RowCall& call, std::string_view name) {
  const Buffer array = call.operand(name, kFull, call.floats());
  Call::require(bool{array}, name, "is missing");
  return array;
}

Affine read_scale(RowCall& call, const Names& names) {
  return {.scale = call.parameter(names.scale, call.floats()),
          .bias = {},
          .scale_offset = call.attribute<double>(names.scale_offset)};
}

NormForward read_forward(RowCall& call, const Names& names, Buffer y) {
  NormForward norm{};
  norm.layout = call.layout();
  norm.epsilon = call.attribute<double>(names.epsilon);
  norm.x = required(call, names.x);
  norm.affine = read_scale(call, names);
  norm.y = y;
  norm.stats.rstd = call.result(names.rstd, kPerRow, call.real());
  return norm;
}

NormBackward read_backward(RowCall& call, const Names& names, Buffer dy) {
  NormBackward norm{};
  norm.layout = call.layout();
  norm.x = required(call, names.x);
  norm.affine = read_scale(call, names);
  norm.stats.rstd = call.operand(names.rstd, kPerRow, call.real());
  norm.dy = dy;
  norm.dx = call.result(names.dx, kFull, norm.x.dtype);
  norm.sums[NormBackward::kDscale] = call.result(names.dscale, kColumnSums, call.real());
  Call::require(bool{norm.stats.rstd}, names.rstd, "is missing");
  return norm;
}

Buffer read_y(RowCall& call) { return call.result("y", kFull, call.floats()); }

NormGate read_norm_gate(RowCall& call) {
  return {.values = required(call, "gate"),
          .activation = call.choice("activation", Activation::kLast),
          .is_first = call.attribute<bool>("gate_first")};
}

Rotation read_rotation(RowCall& call) {
  const int64_t width = call.layout().width, pairs = call.attribute<int64_t>("pairs");
  Call::require(width <= Rotation::kWidestRow, "x", "is too wide");
  Call::require(pairs > 0 && pairs <= width / 2, "pairs", "is out of range");
  const Rotation rotation{.cos = call.parameter("cos", call.floats()),
                          .sin = call.parameter("sin", call.floats()),
                          .pairs = static_cast<int>(pairs),
                          .interleaved = call.attribute<bool>("interleaved")};
  Call::require(rotation.cos && rotation.sin, "cos or sin", "is missing");
  return rotation;
}

}  // namespace

GatedNormForward read_gated_norm_forward(RowCall& call) {
  return {read_forward(call, kOnly, read_y(call)), read_norm_gate(call)};
}

GatedNormBackward read_gated_norm_backward(RowCall& call) {
  const NormGate gate = read_norm_gate(call);
  return {read_backward(call, kOnly, required(call, "dy")), gate,
          call.result("dgate", kFull, gate.values.dtype)};
}

RotatedNormForward read_rotated_norm_forward(RowCall& call) {
  return {read_forward(call, kOnly, read_y(call)), read_rotation(call)};
}

RotatedNormBackward read_rotated_norm_backward(RowCall& call) {
  return {read_backward(call, kOnly, required(call, "dy")), read_rotation(call)};
}

SandwichForward read_sandwich_forward(RowCall& call) {
  Names of_outer = kOnly;
  of_outer.x = "residual";
  const NormForward outer = read_forward(call, of_outer, read_y(call));
  return {read_forward(call, kInner, {}), outer, call.result("total", kFull, outer.x.dtype)};
}

SandwichBackward read_sandwich_backward(RowCall& call) {
  Names of_outer = kOnly;
  of_outer.x = "total";
  of_outer.dx = "dresidual";
  return {read_backward(call, kInner, {}), read_backward(call, of_outer, required(call, "dy")),
          call.operand("dtotal", kFull, call.floats())};
}

}  // namespace jaxnorm
