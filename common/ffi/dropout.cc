// The signatures of dropout's targets.
#include "common/ffi/targets.h"

namespace jaxnorm {
namespace {

using enum Extent;

Dropout read_dropout(RowCall& call) {
  const RowCall::Words key = call.words("key"), numbering = call.words("numbering");
  const int64_t numbers = Dropout::kGroupStrides + call.layout().group_axes;
  Call::require(!key || key.count == 2 || key.count == 4, "key", "must have 2 or 4 words");
  Call::require(numbering.count == (key ? 2 * numbers : 0), "numbering",
                "must come with a key, and have an origin and a stride for each axis");
  return {.key = key,
          .key_is_long = key.count == 4,
          .numbering = {numbering.as<uint32_t>()},
          .rate = call.row_parameter("rate", call.real()),
          .fixed_rate = call.attribute<double>("fixed_rate"),
          .upscale = call.attribute<bool>("upscale")};
}

Branch read_branch(RowCall& call) {
  return {.x = call.operand("x", kFull, call.floats()),
          .bias = call.parameter("x_bias", call.floats()),
          .gate = call.parameter("gate", call.floats()),
          .activation = call.choice("x_activation", Activation::kLast),
          .dropout = read_dropout(call)};
}

}  // namespace

DropoutForward read_dropout_forward(RowCall& call) {
  const DropoutForward add{.layout = call.layout(),
                           .branch = read_branch(call),
                           .residual = call.operand("residual", kFull, call.floats()),
                           .total = call.result("total", kFull, call.floats())};
  Call::require(bool{add.branch.x}, "x", "is missing");
  return add;
}

DropoutBackward read_dropout_backward(RowCall& call, bool needs_dtotal) {
  const DropoutBackward add{.layout = call.layout(),
                            .branch = read_branch(call),
                            .dtotal = call.operand("dtotal", kFull, call.floats()),
                            .dx = call.result("dx", kFull, call.floats()),
                            .sums = {call.result("dx_bias", kColumnSums, call.real()),
                                     call.result("dgate", kColumnSums, call.real())}};
  const bool needs_x =
      add.sums[DropoutBackward::kDgate] || add.branch.activation != Activation::kNone;
  Call::require(add.branch.x || !needs_x, "x", "is missing");
  Call::require(add.dtotal || !needs_dtotal, "dtotal", "is missing");
  return add;
}

}  // namespace jaxnorm
