// The CPU back end's operations.
#pragma once

#include "common/buffer.h"
#include "cpu/core/isa.h"
#include "cpu/core/threads.h"

namespace jaxnorm::cpu {

// Each file of this folder specialises it for its problem, in each build.
template <Isa kIsa, typename Problem>
void run(const Problem& problem, Workspace workspace, const Threads& threads);

}  // namespace jaxnorm::cpu
