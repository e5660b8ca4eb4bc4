// The FFI targets, named jaxnorm_<operation>_<direction>_v<version>.
//
// A target only grows: a new operand is optional, and a new attribute has a default that means the
// old behaviour. So one handler serves all of its versions. Python names the lowest that has a
// call's options, which an older library then refuses where it would have ignored them.
#pragma once

#include "common/column_norm.h"
#include "common/cross_entropy.h"
#include "common/ffi/column_call.h"
#include "common/ffi/row_call.h"
#include "common/gate.h"
#include "common/norm.h"
#include "common/rms_fusions.h"
#include "common/softmax.h"

namespace jaxnorm {

NormForward read_norm_forward(RowCall& call, bool centered);
NormBackward read_norm_backward(RowCall& call, bool centered);
AddNormForward read_add_norm_forward(RowCall& call, bool centered);
AddNormBackward read_add_norm_backward(RowCall& call, bool centered);
GatedNormForward read_gated_norm_forward(RowCall& call);
GatedNormBackward read_gated_norm_backward(RowCall& call);
RotatedNormForward read_rotated_norm_forward(RowCall& call);
RotatedNormBackward read_rotated_norm_backward(RowCall& call);
SandwichForward read_sandwich_forward(RowCall& call);
SandwichBackward read_sandwich_backward(RowCall& call);
GateForward read_gate_forward(RowCall& call);
GateBackward read_gate_backward(RowCall& call);
DropoutForward read_dropout_forward(RowCall& call);
DropoutBackward read_dropout_backward(RowCall& call, bool needs_dtotal);
SoftmaxForward read_softmax_forward(RowCall& call, bool log);
SoftmaxBackward read_softmax_backward(RowCall& call, bool log);
CrossEntropyForward read_cross_entropy_forward(RowCall& call);
CrossEntropyBackward read_cross_entropy_backward(RowCall& call);
SoftCrossEntropyForward read_soft_cross_entropy_forward(RowCall& call);
SoftCrossEntropyBackward read_soft_cross_entropy_backward(RowCall& call);
CrossEntropyWithGradient read_cross_entropy_with_gradient(RowCall& call);
ColumnNormForward read_column_norm_forward(ColumnCall& call, ColumnNorm kind);
ColumnNormBackward read_column_norm_backward(ColumnCall& call, ColumnNorm kind);
InnerSoftmaxForward read_inner_softmax_forward(ColumnCall& call, bool log);
InnerSoftmaxBackward read_inner_softmax_backward(ColumnCall& call, bool log);

template <typename Problem, typename Kind, typename... Rest>
Kind kind_of_call(Problem (*read)(Kind&, Rest...));

// `kRead(call, kArguments...)` takes a call's buffers, and gives the problem that a back end runs.
template <auto kRead, auto... kArguments>
struct Reader {
  using Kind = decltype(kind_of_call(kRead));
  using Problem = decltype(kRead(std::declval<Kind&>(), kArguments...));

  static Problem read(Kind& call) { return kRead(call, kArguments...); }
};

// For a target whose version 2 takes rows that are split among devices.
template <auto kRead, auto... kArguments>
struct SplitReader : Reader<kRead, kArguments...> {
  static auto read(RowCall& call) {
    call.allow_split_rows();
    return kRead(call, kArguments...);
  }
};

template <typename Visit>
void for_each_target(Visit visit) {
  const auto add = [&](const std::string& name, auto reader, int newest_version = 1) {
    for (int version = 1; version <= newest_version; ++version)
      visit("jaxnorm_" + name + "_v" + std::to_string(version), reader);
  };
  add("layer_norm_forward", SplitReader<read_norm_forward, true>{}, 2);
  add("layer_norm_backward", SplitReader<read_norm_backward, true>{}, 2);
  add("rms_norm_forward", SplitReader<read_norm_forward, false>{}, 2);
  add("rms_norm_backward", SplitReader<read_norm_backward, false>{}, 2);
  add("add_layer_norm_forward", SplitReader<read_add_norm_forward, true>{}, 2);
  add("add_layer_norm_backward", SplitReader<read_add_norm_backward, true>{}, 2);
  add("add_rms_norm_forward", SplitReader<read_add_norm_forward, false>{}, 2);
  add("add_rms_norm_backward", SplitReader<read_add_norm_backward, false>{}, 2);
  add("gated_rms_norm_forward", SplitReader<read_gated_norm_forward>{}, 2);
  add("gated_rms_norm_backward", SplitReader<read_gated_norm_backward>{}, 2);
  add("rms_norm_rope_forward", Reader<read_rotated_norm_forward>{});
  add("rms_norm_rope_backward", Reader<read_rotated_norm_backward>{});
  add("sandwich_rms_norm_forward", SplitReader<read_sandwich_forward>{}, 2);
  add("sandwich_rms_norm_backward", SplitReader<read_sandwich_backward>{}, 2);
  add("gated_activation_forward", Reader<read_gate_forward>{});
  add("gated_activation_backward", Reader<read_gate_backward>{});
  add("dropout_forward", Reader<read_dropout_forward>{});
  add("dropout_backward", Reader<read_dropout_backward, true>{});
  add("softmax_forward", SplitReader<read_softmax_forward, false>{}, 2);
  add("softmax_backward", SplitReader<read_softmax_backward, false>{}, 2);
  add("log_softmax_forward", SplitReader<read_softmax_forward, true>{}, 2);
  add("log_softmax_backward", SplitReader<read_softmax_backward, true>{}, 2);
  add("cross_entropy_forward", SplitReader<read_cross_entropy_forward>{}, 2);
  add("cross_entropy_backward", SplitReader<read_cross_entropy_backward>{}, 2);
  add("soft_cross_entropy_forward", SplitReader<read_soft_cross_entropy_forward>{}, 2);
  add("soft_cross_entropy_backward", SplitReader<read_soft_cross_entropy_backward>{}, 2);
  add("cross_entropy_with_gradient", SplitReader<read_cross_entropy_with_gradient>{}, 2);

  using enum ColumnNorm;
  add("group_norm_forward", Reader<read_column_norm_forward, kGroups>{});
  add("group_norm_backward", Reader<read_column_norm_backward, kGroups>{});
  add("standardize_forward", Reader<read_column_norm_forward, kGiven>{});
  add("standardize_backward", Reader<read_column_norm_backward, kGiven>{});
  add("inner_layer_norm_forward", Reader<read_column_norm_forward, kInnerLayer>{});
  add("inner_layer_norm_backward", Reader<read_column_norm_backward, kInnerLayer>{});
  add("inner_rms_norm_forward", Reader<read_column_norm_forward, kInnerRms>{});
  add("inner_rms_norm_backward", Reader<read_column_norm_backward, kInnerRms>{});
  add("inner_softmax_forward", Reader<read_inner_softmax_forward, false>{});
  add("inner_softmax_backward", Reader<read_inner_softmax_backward, false>{});
  add("inner_log_softmax_forward", Reader<read_inner_softmax_forward, true>{});
  add("inner_log_softmax_backward", Reader<read_inner_softmax_backward, true>{});
}

}  // namespace jaxnorm
