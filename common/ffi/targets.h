// The FFI targets. A released target never changes: a change takes the next version number.
#pragma once

#include "common/ffi/call.h"
#include "common/norm.h"

namespace jaxnorm {

NormForward read_norm_forward(Call& call, bool centered);
NormBackward read_norm_backward(Call& call, bool centered);
AddNormForward read_add_norm_forward(Call& call, bool centered);
AddNormBackward read_add_norm_backward(Call& call, bool centered);
DropoutForward read_dropout_forward(Call& call);
DropoutBackward read_dropout_backward(Call& call, bool needs_dtotal);

// `kRead(call, kArguments...)` takes a call's buffers, and gives the problem that a back end runs.
template <auto kRead, auto... kArguments>
struct Reader {
  static auto read(Call& call) { return kRead(call, kArguments...); }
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
}

}  // namespace jaxnorm
