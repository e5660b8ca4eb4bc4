// The FFI targets. A released target never changes: a change takes the next version number.
#pragma once

#include "common/column_norm.h"
#include "common/ffi/column_call.h"
#include "common/ffi/row_call.h"
#include "common/norm.h"
#include "common/softmax.h"

namespace jaxnorm {

NormForward read_norm_forward(RowCall& call, bool centered);
NormBackward read_norm_backward(RowCall& call, bool centered);
AddNormForward read_add_norm_forward(RowCall& call, bool centered);
AddNormBackward read_add_norm_backward(RowCall& call, bool centered);
DropoutForward read_dropout_forward(RowCall& call);
DropoutBackward read_dropout_backward(RowCall& call, bool needs_dtotal);
SoftmaxForward read_softmax_forward(RowCall& call, bool log);
SoftmaxBackward read_softmax_backward(RowCall& call, bool log);
CrossEntropyForward read_cross_entropy_forward(RowCall& call);
CrossEntropyBackward read_cross_entropy_backward(RowCall& call);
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

  static auto read(Kind& call) { return kRead(call, kArguments...); }
};

template <typename Visit>
void for_each_target(Visit visit) {
  visit("jaxnorm_layer_norm_forward_v1", Reader<read_norm_forward, true>{});
  visit("jaxnorm_layer_norm_backward_v1", Reader<read_norm_backward, true>{});
  visit("jaxnorm_rms_norm_forward_v1", Reader<read_norm_forward, false>{});
  visit("jaxnorm_rms_norm_backward_v1", Reader<read_norm_backward, false>{});
  visit("jaxnorm_add_layer_norm_forward_v1", Reader<read_add_norm_forward, true>{});
  visit("jaxnorm_add_layer_norm_backward_v1", Reader<read_add_norm_backward, true>{});
  visit("jaxnorm_add_rms_norm_forward_v1", Reader<read_add_norm_forward, false>{});
  visit("jaxnorm_add_rms_norm_backward_v1", Reader<read_add_norm_backward, false>{});
  visit("jaxnorm_dropout_forward_v1", Reader<read_dropout_forward>{});
  visit("jaxnorm_dropout_backward_v1", Reader<read_dropout_backward, true>{});
  visit("jaxnorm_softmax_forward_v1", Reader<read_softmax_forward, false>{});
  visit("jaxnorm_softmax_backward_v1", Reader<read_softmax_backward, false>{});
  visit("jaxnorm_log_softmax_forward_v1", Reader<read_softmax_forward, true>{});
  visit("jaxnorm_log_softmax_backward_v1", Reader<read_softmax_backward, true>{});
  visit("jaxnorm_cross_entropy_forward_v1", Reader<read_cross_entropy_forward>{});
  visit("jaxnorm_cross_entropy_backward_v1", Reader<read_cross_entropy_backward>{});

  using enum ColumnNorm;
  visit("jaxnorm_group_norm_forward_v1", Reader<read_column_norm_forward, kGroups>{});
  visit("jaxnorm_group_norm_backward_v1", Reader<read_column_norm_backward, kGroups>{});
  visit("jaxnorm_standardize_forward_v1", Reader<read_column_norm_forward, kGiven>{});
  visit("jaxnorm_standardize_backward_v1", Reader<read_column_norm_backward, kGiven>{});
  visit("jaxnorm_inner_layer_norm_forward_v1", Reader<read_column_norm_forward, kInnerLayer>{});
  visit("jaxnorm_inner_layer_norm_backward_v1", Reader<read_column_norm_backward, kInnerLayer>{});
  visit("jaxnorm_inner_rms_norm_forward_v1", Reader<read_column_norm_forward, kInnerRms>{});
  visit("jaxnorm_inner_rms_norm_backward_v1", Reader<read_column_norm_backward, kInnerRms>{});
  visit("jaxnorm_inner_softmax_forward_v1", Reader<read_inner_softmax_forward, false>{});
  visit("jaxnorm_inner_softmax_backward_v1", Reader<read_inner_softmax_backward, false>{});
  visit("jaxnorm_inner_log_softmax_forward_v1", Reader<read_inner_softmax_forward, true>{});
  visit("jaxnorm_inner_log_softmax_backward_v1", Reader<read_inner_softmax_backward, true>{});
}

}  // namespace jaxnorm
