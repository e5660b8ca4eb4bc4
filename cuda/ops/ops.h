// The GPU back end's operations.
#pragma once

#include "common/column_norm.h"
#include "common/cross_entropy.h"
#include "common/gate.h"
#include "common/norm.h"
#include "common/rms_fusions.h"
#include "common/row_workspace.h"
#include "common/softmax.h"
#include "cuda/core/device.h"

namespace jaxnorm::gpu {

// Before the first `run` of such a problem on the current device.
template <typename Problem>
void load_kernels_for() {
  load(kernels_for<Problem>());
  load(kernels_for<PartialSums>());
  if (std::is_same_v<Problem, CrossEntropyWithGradient>) load(kernels_for<CrossEntropyForward>());
}

void run(const NormForward& norm, Workspace workspace, Stream stream);
void run(const NormBackward& norm, Workspace workspace, Stream stream);
void run(const AddNormForward& fused, Workspace workspace, Stream stream);
void run(const AddNormBackward& fused, Workspace workspace, Stream stream);
void run(const GatedNormForward& fused, Workspace workspace, Stream stream);
void run(const GatedNormBackward& fused, Workspace workspace, Stream stream);
void run(const RotatedNormForward& fused, Workspace workspace, Stream stream);
void run(const RotatedNormBackward& fused, Workspace workspace, Stream stream);
void run(const SandwichForward& fused, Workspace workspace, Stream stream);
void run(const SandwichBackward& fused, Workspace workspace, Stream stream);
void run(const GateForward& forward, Workspace workspace, Stream stream);
void run(const GateBackward& backward, Workspace workspace, Stream stream);
void run(const DropoutForward& add, Workspace workspace, Stream stream);
void run(const DropoutBackward& add, Workspace workspace, Stream stream);
void run(const SoftmaxForward& softmax, Workspace workspace, Stream stream);
void run(const SoftmaxBackward& softmax, Workspace workspace, Stream stream);
void run(const CrossEntropyForward& loss, Workspace workspace, Stream stream);
void run(const CrossEntropyBackward& loss, Workspace workspace, Stream stream);
void run(const CrossEntropyWithGradient& loss, Workspace workspace, Stream stream);
void run(const SoftCrossEntropyForward& loss, Workspace workspace, Stream stream);
void run(const SoftCrossEntropyBackward& loss, Workspace workspace, Stream stream);
void run(const ColumnNormForward& norm, Workspace workspace, Stream stream);
void run(const ColumnNormBackward& norm, Workspace workspace, Stream stream);
void run(const InnerSoftmaxForward& softmax, Workspace workspace, Stream stream);
void run(const InnerSoftmaxBackward& softmax, Workspace workspace, Stream stream);

// A ColumnNormForward without y, whose groups are rows.
void run_row_moments(const ColumnNormForward& norm, Workspace workspace, Stream stream);
// Their gradient, for a problem that `is_of_row_moments`.
bool is_of_row_moments(const ColumnNormBackward& norm);
void run_row_moments_backward(const ColumnNormBackward& norm, Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
