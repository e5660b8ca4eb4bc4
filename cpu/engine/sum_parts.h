// The second step of a parameter's gradient: adding up its parts, in a fixed order.
#pragma once

#include "common/row_workspace.h"
#include "cpu/core/threads.h"

namespace jaxnorm::cpu {

void sum_parts(const PartialSums& sums, const Threads& threads);

}  // namespace jaxnorm::cpu
