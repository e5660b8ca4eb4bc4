// The signatures of the norms' targets.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

Affine read_affine(RowCall& call) {
  return {.scale = call.parameter("scale", call.floats()),
          .bias = call.parameter("bias", call.floats()),
          .scale_offset = call.attribute<double>("scale_offset", 0),
          .activation = call.choice("activation", Activation::kLast)};
}

Quantization read_quantization(RowCall& call) {
  using enum Dtype;
  Quantization quantization{
      .values = call.result("quantized", kFull, {kInt8, kFloat8E4m3, kFloat8E5m2}),
      .given_scale = call.row_parameter("given_scale", kFloat32),
      .row_scale = call.result("row_scale", kPerRow, kFloat32)};
  if (!quantization) return quantization;
  Call::require(!(quantization.given_scale && quantization.row_scale), "row_scale",
                "excludes given_scale");
  quantization.rounding = call.choice("rounding", Rounding::kAway);
  quantization.lowest = call.attribute<double>("lowest");
  quantization.highest = call.attribute<double>("highest");
  quantization.share_of_highest = 1 / quantization.highest;
  return quantization;
}

// RMS norm has no mean: a call that names one is refused.
template <typename Take>
SavedStats read_stats(bool centered, Take take) {
  if (!centered) return {.mean = {}, .correction = {}, .rstd = take("rstd")};
  return {.mean = take("mean"), .correction = take("correction"), .rstd = take("rstd")};
}

// `input` names what is normalised, or going forward, what has its type.
NormForward read_forward(RowCall& call, bool centered, std::string_view input) {
  const auto statistic = [&](auto name) { return call.result(name, kPerRow, call.real()); };
  const NormForward norm{.layout = call.layout(),
                         .centered = centered,
                         .epsilon = call.attribute<double>("epsilon"),
                         .x = call.operand(input, kFull, call.floats()),
                         .affine = read_affine(call),
                         .y = call.result("y", kFull, call.floats()),
                         .quantization = read_quantization(call),
                         .variance = statistic("var"),
                         .stats = read_stats(centered, statistic)};
  Call::require(bool{norm.x}, input, "is missing");
  Call::require(!(norm.y && norm.quantization), "y", "excludes a quantised result");
  return norm;
}

NormBackward read_backward(RowCall& call, bool centered, std::string_view input,
                           std::string_view gradient) {
  const auto statistic = [&](auto name) { return call.operand(name, kPerRow, call.real()); };
  const NormBackward norm{.layout = call.layout(),
                          .centered = centered,
                          .x = call.operand(input, kFull, call.floats()),
                          .affine = read_affine(call),
                          .stats = read_stats(centered, statistic),
                          .dy = call.operand("dy", kFull, call.floats()),
                          .dmean = centered ? statistic("dmean") : Buffer{},
                          .dvariance = statistic("dvar"),
                          .dx = call.result(gradient, kFull, call.floats()),
                          .sums = {call.result("dscale", kColumnSums, call.real()),
                                   call.result("dbias", kColumnSums, call.real())}};
  Call::require(bool{norm.x}, input, "is missing");
  Call::require(norm.stats.rstd && (!centered || (norm.stats.mean && norm.stats.correction)),
                "a saved statistic", "is missing");
  Call::require(!norm.dx || norm.dx.dtype == norm.x.dtype, gradient,
                "must have its operand's type");
  return norm;
}

}  // namespace

NormForward read_norm_forward(RowCall& call, bool centered) {
  return read_forward(call, centered, "x");
}

NormBackward read_norm_backward(RowCall& call, bool centered) {
  return read_backward(call, centered, "x", "dx");
}

AddNormForward read_add_norm_forward(RowCall& call, bool centered) {
  const AddNormForward fused{read_dropout_forward(call), read_forward(call, centered, "residual")};
  Call::require(fused.add.branch.activation == Activation::kNone, "x_activation", "must be 0");
  Call::require(!fused.add.total || fused.add.total.dtype == fused.add.residual.dtype, "total",
                "must have the residual's type");
  return fused;
}

AddNormBackward read_add_norm_backward(RowCall& call, bool centered) {
  const AddNormBackward fused{read_dropout_backward(call, false),
                              read_backward(call, centered, "total", "dresidual")};
  Call::require(fused.add.branch.activation == Activation::kNone, "x_activation", "must be 0");
  return fused;
}

}  // namespace jaxnorm
