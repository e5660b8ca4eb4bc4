// The signatures of the column engines' targets.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum ColumnCall::Per;

ColumnLayout single_columns(const ColumnCall& call) {
  const ColumnLayout layout = call.layout();
  Call::require(layout.members == 1 && layout.after == 1, "the last two axes", "must have size 1");
  return layout;
}

ColumnInput read_input(ColumnCall& call, ColumnNorm kind, bool has_stats) {
  const bool inner = kind >= ColumnNorm::kInnerLayer;
  const auto statistic = [&](auto name) {
    return has_stats ? call.table(name, kGroup, call.real()) : Table{};
  };
  const Dtypes parameter_types =
      inner ? call.real() : call.floats();  // Read in every row, or once.
  const ColumnInput in{
      .layout = inner ? single_columns(call) : call.layout(),
      .kind = kind,
      .x = call.operand("x", kElement, call.floats()),
      .scale = call.table("scale", inner ? kRow : kChannel, parameter_types),
      .bias = call.table("bias", inner ? kRow : kChannel, parameter_types),
      .scale_offset = call.attribute<double>("scale_offset"),
      .activation = call.choice("activation", Activation::kLast),
      .shortcut = inner ? Buffer{} : call.operand("shortcut", kElement, call.floats()),
      .mean = statistic("mean"),
      .correction = statistic("correction"),
      .rstd = statistic("rstd")};
  Call::require(bool{in.x}, "x", "is missing");
  return in;
}

}  // namespace

ColumnNormForward read_column_norm_forward(ColumnCall& call, ColumnNorm kind) {
  const bool given = kind == ColumnNorm::kGiven;
  const auto statistic = [&](auto name) {
    return given ? Buffer{} : call.result(name, kGroup, call.real());
  };
  return {.in = read_input(call, kind, given),
          .epsilon = call.attribute<double>("epsilon"),
          .y = call.result("y", kElement, call.floats()),
          .variance = statistic("var"),
          .stats = {statistic("mean"), statistic("correction"), statistic("rstd")}};
}

ColumnNormBackward read_column_norm_backward(ColumnCall& call, ColumnNorm kind) {
  const ColumnInput in = read_input(call, kind, true);
  const auto cotangent = [&](auto name, bool fits) {
    return fits ? call.table(name, kGroup, call.real()) : Table{};
  };
  const auto sum = [&](auto name) {
    return call.result(name, in.is_inner() ? kRow : kChannel, call.real());
  };
  return {.in = in,
          .dy = call.operand("dy", kElement, call.floats()),
          .dmean = cotangent("dmean", !in.is_given()),
          .dvariance = cotangent("dvar", !in.is_given()),
          .dshift = cotangent("dshift", in.is_given()),
          .dstretch = cotangent("dstretch", in.is_given()),
          .dx = call.result("dx", kElement, in.x.dtype),
          .dshortcut = in.is_inner() ? Buffer{} : call.result("dshortcut", kElement, call.floats()),
          .dscale = sum("dscale"),
          .dbias = sum("dbias")};
}

InnerSoftmaxForward read_inner_softmax_forward(ColumnCall& call, bool log) {
  const InnerSoftmaxForward softmax{.layout = single_columns(call),
                                    .log = log,
                                    .x = call.operand("x", kElement, call.floats()),
                                    .scale = call.attribute<double>("fixed_scale"),
                                    .y = call.result("y", kElement, call.floats()),
                                    .saved = {call.result("maximum", kGroup, call.real()),
                                              call.result("log_sum", kGroup, call.real())}};
  Call::require(bool{softmax.x}, "x", "is missing");
  return softmax;
}

InnerSoftmaxBackward read_inner_softmax_backward(ColumnCall& call, bool log) {
  const Table maximum = call.table("maximum", kGroup, call.real());
  const InnerSoftmaxBackward softmax{
      .layout = single_columns(call),
      .log = log,
      .input = call.operand(maximum || log ? "x" : "y", kElement, call.floats()),
      .scale = call.attribute<double>("fixed_scale"),
      .maximum = maximum,
      .log_sum = call.table("log_sum", kGroup, call.real()),
      .dy = call.operand("dy", kElement, call.floats()),
      .dx = call.result("dx", kElement, call.floats())};
  Call::require(softmax.input && softmax.dy && softmax.dx, "x or y, dy, or dx", "is missing");
  Call::require(bool{maximum} == bool{softmax.log_sum} && (maximum || !log), "a saved statistic",
                "is missing");
  return softmax;
}

}  // namespace jaxnorm
