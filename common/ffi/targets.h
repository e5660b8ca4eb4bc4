// The FFI targets. A released target never changes: a change takes the next version number.
#pragma once

#include "common/ffi/call.h"
#include "common/norm.h"

namespace jaxnorm {

NormForward read_norm_forward(Call& call, bool centered);
NormBackward read_norm_backward(Call& call, bool centered);

// Calls `visit(name, read)`, where `read(call)` gives the problem that a back end then runs.
template <typename Visit>
void for_each_target(Visit visit) {
  visit("jaxnorm_layer_norm_forward_v1", [](Call& c) { return read_norm_forward(c, true); });
  visit("jaxnorm_layer_norm_backward_v1", [](Call& c) { return read_norm_backward(c, true); });
  visit("jaxnorm_rms_norm_forward_v1", [](Call& c) { return read_norm_forward(c, false); });
  visit("jaxnorm_rms_norm_backward_v1", [](Call& c) { return read_norm_backward(c, false); });
}

}  // namespace jaxnorm
