// The signatures of the norms' targets.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

Affine read_affine(Call& call) {
  return {.scale = call.parameter("scale", call.floats()),
          .bias = call.parameter("bias", call.floats()),
          .scale_offset = call.attribute<double>("scale_offset"),
          .activation = call.choice("activation", Activation::kGeluExact)};
}

// RMS norm has no mean: a call that names one is refused.
template <typename Take>
SavedStats read_stats(bool centered, Take take) {
  if (!centered) return {.mean = {}, .correction = {}, .rstd = take("rstd")};
  return {.mean = take("mean"), .correction = take("correction"), .rstd = take("rstd")};
}

}  // namespace

NormForward read_norm_forward(Call& call, bool centered) {
  const auto statistic = [&](auto name) { return call.result(name, kPerRow, call.real()); };
  const NormForward norm{.layout = call.layout(),
                         .centered = centered,
                         .epsilon = call.attribute<double>("epsilon"),
                         .x = call.operand("x", kFull, call.floats()),
                         .affine = read_affine(call),
                         .y = call.result("y", kFull, call.floats()),
                         .variance = statistic("var"),
                         .stats = read_stats(centered, statistic)};
  Call::require(bool{norm.x}, "x", "is missing");
  return norm;
}

NormBackward read_norm_backward(Call& call, bool centered) {
  const auto statistic = [&](auto name) { return call.operand(name, kPerRow, call.real()); };
  const NormBackward norm{.layout = call.layout(),
                          .centered = centered,
                          .x = call.operand("x", kFull, call.floats()),
                          .affine = read_affine(call),
                          .stats = read_stats(centered, statistic),
                          .dy = call.operand("dy", kFull, call.floats()),
                          .dmean = centered ? statistic("dmean") : Buffer{},
                          .dvariance = statistic("dvar"),
                          .dx = call.result("dx", kFull, call.floats()),
                          .sums = {call.result("dscale", kColumnSums, call.real()),
                                   call.result("dbias", kColumnSums, call.real())}};
  Call::require(bool{norm.x}, "x", "is missing");
  Call::require(norm.stats.rstd && (!centered || (norm.stats.mean && norm.stats.correction)),
                "a saved statistic", "is missing");
  Call::require(!norm.dx || norm.dx.dtype == norm.x.dtype, "dx", "must have x's type");
  return norm;
}

}  // namespace jaxnorm
