// The signatures of softmax's and cross-entropy's targets.
#include <algorithm>
#include <limits>

#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

// The arithmetic's type must hold the cap and its reciprocal. A larger cap is as good as none.
template <typename Real>
double representable_cap(double cap) {
  using Limits = std::numeric_limits<Real>;
  const bool is_none = bits_as<int64_t>(cap) <= 0;  // XLA's threads take a subnormal for 0.
  return is_none || cap > Limits::max() ? 0 : std::max<double>(cap, Limits::min());
}

double read_soft_cap(const RowCall& call) {
  const double cap = call.attribute<double>("soft_cap");
  return call.real() == Dtype::kFloat64 ? representable_cap<double>(cap)
                                        : representable_cap<float>(cap);
}

Logits read_logits(RowCall& call) {
  return {.x = call.operand("x", kFull, call.floats()),
          .scale = call.row_parameter("scale", call.real()),
          .fixed_scale = call.attribute<double>("fixed_scale"),
          .soft_cap = read_soft_cap(call),
          .bias = call.parameter("bias", call.floats()),
          .where = call.parameter("where", Dtype::kBool),
          .last_key = call.row_parameter("last_key", Dtype::kInt32)};
}

SavedExpSums saved_results(RowCall& call) {
  return {call.result("maximum", kPerRow, call.real()),
          call.result("log_sum", kPerRow, call.real())};
}

SavedExpSums saved_operands(RowCall& call) {
  const SavedExpSums saved{call.operand("maximum", kPerRow, call.real()),
                           call.operand("log_sum", kPerRow, call.real())};
  Call::require(saved.maximum && saved.log_sum, "a saved statistic", "is missing");
  return saved;
}

Classes read_classes(RowCall& call, Buffer labels, SavedExpSums saved) {
  const Classes classes{.layout = call.layout(),
                        .logits = call.operand("logits", kFull, call.floats()),
                        .labels = labels,
                        .soft_cap = read_soft_cap(call),
                        .smoothing = call.attribute<double>("smoothing"),
                        .saved = saved};
  Call::require(classes.logits && classes.labels, "logits or labels", "is missing");
  return classes;
}

Buffer integer_labels(RowCall& call) { return call.operand("labels", kPerRow, Dtype::kInt32); }
Buffer soft_labels(RowCall& call) { return call.operand("labels", kFull, call.floats()); }

Classes read_ignoring_classes(RowCall& call, SavedExpSums saved) {
  Classes classes = read_classes(call, integer_labels(call), saved);
  classes.ignore_index = call.attribute<int64_t>("ignore_index");
  return classes;
}

}  // namespace

SoftmaxForward read_softmax_forward(RowCall& call, bool log) {
  const SoftmaxForward softmax{.layout = call.layout(),
                               .log = log,
                               .logits = read_logits(call),
                               .y = call.result("y", kFull, call.floats()),
                               .saved = saved_results(call)};
  Call::require(bool{softmax.logits.x}, "x", "is missing");
  return softmax;
}

SoftmaxBackward read_softmax_backward(RowCall& call, bool log) {
  const Buffer y = call.operand("y", kFull, call.floats());
  const SoftmaxBackward softmax{.layout = call.layout(),
                                .log = log,
                                .logits = read_logits(call),
                                .y = y,
                                .saved = y ? SavedExpSums{} : saved_operands(call),
                                .dy = call.operand("dy", kFull, call.floats()),
                                .dx = call.result("dx", kFull, call.floats()),
                                .sums = {call.result("dbias", kColumnSums, call.real()),
                                         call.result("dscale", kColumnSums, call.real())}};
  Call::require(bool{softmax.dy}, "dy", "is missing");
  Call::require(bool{y} != bool{softmax.logits.x}, "exactly one of x and y", "must be given");
  const bool needs_x = log || softmax.logits.soft_cap > 0 || softmax.sums[SoftmaxBackward::kDscale];
  Call::require(!(y && needs_x), "x", "is missing");
  return softmax;
}

CrossEntropyForward read_cross_entropy_forward(RowCall& call) {
  return {.classes = read_ignoring_classes(call, saved_results(call)),
          .loss = call.result("loss", kPerRow, call.real()),
          .logsumexp = call.result("logsumexp", kPerRow, call.real())};
}

CrossEntropyBackward read_cross_entropy_backward(RowCall& call) {
  const Classes classes = read_ignoring_classes(call, saved_operands(call));
  const CrossEntropyBackward loss{.classes = classes,
                                  .dloss = call.operand("dloss", kPerRow, call.real()),
                                  .dlogsumexp = call.operand("dlogsumexp", kPerRow, call.real()),
                                  .dlogits = call.result("dlogits", kFull, classes.logits.dtype)};
  Call::require(bool{loss.dlogits}, "dlogits", "is missing");
  return loss;
}

SoftCrossEntropyForward read_soft_cross_entropy_forward(RowCall& call) {
  return {.classes = read_classes(call, soft_labels(call), saved_results(call)),
          .loss = call.result("loss", kPerRow, call.real()),
          .logsumexp = call.result("logsumexp", kPerRow, call.real()),
          .mass = call.result("mass", kPerRow, call.real())};
}

SoftCrossEntropyBackward read_soft_cross_entropy_backward(RowCall& call) {
  const Classes classes = read_classes(call, soft_labels(call), saved_operands(call));
  const SoftCrossEntropyBackward loss{
      .classes = classes,
      .mass = call.operand("mass", kPerRow, call.real()),
      .dloss = call.operand("dloss", kPerRow, call.real()),
      .dlogsumexp = call.operand("dlogsumexp", kPerRow, call.real()),
      .dlogits = call.result("dlogits", kFull, classes.logits.dtype),
      .dlabels = call.result("dlabels", kFull, classes.labels.dtype)};
  Call::require(bool{loss.mass}, "a saved statistic", "is missing");
  return loss;
}

CrossEntropyWithGradient read_cross_entropy_with_gradient(RowCall& call) {
  CrossEntropyWithGradient loss;
  loss.classes = read_classes(call, integer_labels(call), {});
  loss.loss = call.result("loss", kPerRow, call.real());
  loss.logsumexp = call.result("logsumexp", kPerRow, call.real());
  loss.is_one_hot = true;
  loss.bias = call.parameter("bias", call.floats());
  Call::require(!loss.bias || (loss.classes.layout.groups == 1 && loss.bias.column_stride == 1),
                "bias", "must have one value for each class");
  loss.dloss = call.operand("dloss", kPerRow, call.real());
  loss.dlogsumexp = call.operand("dlogsumexp", kPerRow, call.real());
  loss.dsquare = call.operand("dsquare", kPerRow, call.real());
  loss.dlogits = call.result("dlogits", kFull, loss.classes.logits.dtype);
  return loss;
}

}  // namespace jaxnorm
