// The GPU back end's operations.
#pragma once

#include "common/norm.h"
#include "cuda/core/device.h"

namespace jaxnorm::gpu {

void run(const NormForward& norm, Workspace workspace, Stream stream);
void run(const NormBackward& norm, Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
