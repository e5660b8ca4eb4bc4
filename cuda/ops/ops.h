// The GPU back end's operations.
#pragma once

#include "common/column_norm.h"
#include "common/norm.h"
#include "common/softmax.h"
#include "cuda/core/device.h"

namespace jaxnorm::gpu {

void run(const NormForward& norm, Workspace workspace, Stream stream);
void run(const NormBackward& norm, Workspace workspace, Stream stream);
void run(const AddNormForward& fused, Workspace workspace, Stream stream);
void run(const AddNormBackward& fused, Workspace workspace, Stream stream);
void run(const DropoutForward& add, Workspace workspace, Stream stream);
void run(const DropoutBackward& add, Workspace workspace, Stream stream);
void run(const SoftmaxForward& softmax, Workspace workspace, Stream stream);
void run(const SoftmaxBackward& softmax, Workspace workspace, Stream stream);
void run(const CrossEntropyForward& loss, Workspace workspace, Stream stream);
void run(const CrossEntropyBackward& loss, Workspace workspace, Stream stream);
void run(const ColumnNormForward& norm, Workspace workspace, Stream stream);
void run(const ColumnNormBackward& norm, Workspace workspace, Stream stream);
void run(const InnerSoftmaxForward& softmax, Workspace workspace, Stream stream);
void run(const InnerSoftmaxBackward& softmax, Workspace workspace, Stream stream);

// A ColumnNormForward without y, whose groups are rows.
void run_row_moments(const ColumnNormForward& norm, Workspace workspace, Stream stream);
// Their gradient. False if the problem is any other, and nothing was launched.
bool try_row_moments_backward(const ColumnNormBackward& norm, Workspace workspace, Stream stream);

}  // namespace jaxnorm::gpu
