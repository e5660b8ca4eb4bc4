// The second step of a column sum: adding up its parts, in a fixed order.
#pragma once

#include "common/row_workspace.h"
#include "cuda/core/device.h"

namespace jaxnorm::gpu {

void sum_parts(const PartialSums& sums, Stream stream);

}  // namespace jaxnorm::gpu
