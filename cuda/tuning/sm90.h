// The tuning for Hopper (H100, H200).
//
// Beside each row is a workload of `python -m benchmarks.sweep`, or a model's call, that takes it,
// in bfloat16 on an H200 unless it says otherwise, and that direction's share of the copy limit:
// without the row -> with it.
#pragma once

#include "cuda/tuning/tuning.h"

namespace jaxnorm::gpu::sm90 {

using enum RowOp;
using namespace option;

// For kernels that compute little and have at most one parameter. A team then starts quickly, and
// can afford to take few rows.
inline constexpr RowTuning kLight{.most_ragged_threads = 4096,
                                  .plain_walk = 4,
                                  .uneven_walk = 16,
                                  .ragged_walk = 16,
                                  .full_quad_walk = 4};
// Loading two parameters element by element is slow, so teams on ragged rows take many.
inline constexpr RowTuning kTwoParameters{
    .most_ragged_threads = 4096, .plain_walk = 4, .uneven_walk = 16, .full_quad_walk = 8};
// Each block stores a part of every column sum, so blocks are large and take many rows.
inline constexpr RowTuning kSumming{.cost_of_packs = {2.5, 3.5, 5.8, 8}, .block_threads = 256};

// Instructions bound a residual norm that draws a mask, so a thread should spread a row's fixed
// cost over many packs. Four packs make registers spill.
constexpr RowTuning with_dropout(RowTuning tuning, double cost_alone = 1.3) {
  tuning.cost_of_packs[2] = 4.7;
  tuning.cost_of_packs[3] = 7.1;
  tuning.cost_alone = cost_alone;
  tuning.parks = true;
  tuning.most_stages = 2;
  return tuning;
}

// Softmax needs few registers, and a team has no parameters to load when it starts.
constexpr RowTuning softmax(RowTuning tuning) {
  tuning.tile_threads = 128;
  tuning.fills_cluster = true;
  tuning.most_ragged_threads = kMaxClusterBlocks * kMaxBlockThreads;
  tuning.plain_walk = 2;
  return tuning;
}

// clang-format off
inline constexpr TunedRows kRows[] = {
  // Instructions bound a quantising kernel as much as memory does.
  {{.op = kNormForward, .with = kQuantized},  // layer_norm_int8:4096: 85 -> 88
   {.l2_prefetch = false, .most_stages = 2}},
  {{.op = kNormForward, .types = k16Bit, .with = kActivation},  // group_norm_silu_nchw:256x256x14x14: 46 -> 53
   {.cost_of_packs = {2.5, 3.5, 6.5}, .l2_prefetch = false}},
  // Rows whose float32 parameters are too large for a direct kernel.
  {{.op = kNormForward, .types = k16Bit, .from_width = 12289, .with = kBias},  // layer_norm:16384, H100: 92 -> 96
   {.most_ragged_threads = 4096, .plain_walk = 4, .uneven_walk = 4}},
  {{.op = kNormForward, .types = k16Bit, .with = kBias},  // layer_norm:100: 77 -> 83
   kTwoParameters},
  // On shorter float32 rows, memory hides the loading of both parameters.
  {{.op = kNormForward, .from_width = 257, .with = kBias},  // layer_norm:1024 float32: 92 -> 98
   kTwoParameters},
  {{.op = kNormForward},  // rms_norm:1024 float32: 94 -> 99
   kLight},

  // With two inputs of float32, one pack for each thread gives twice the warps.
  {{.op = kNormBackward, .types = kFloat32},  // layer_norm:1024 float32: 90 -> 98
   {.cost_of_packs = {1, 3}, .block_threads = 256}},
  // Blocks that share a multiprocessor do better with a third stage than with an L2 prefetch.
  {{.op = kNormBackward, .types = k16Bit, .with = kCentered, .without = kRagged},  // layer_norm:768: 86 -> 93
   {.cost_of_packs = {2.5, 3.5, 5.9, 8}, .block_threads = 256, .l2_prefetch_only_alone = true}},
  {{.op = kNormBackward, .types = k16Bit, .without = kRagged},  // rms_norm:768: 86 -> 98
   {.cost_of_packs = {2.5, 3.5, 7.5, 8}, .l2_prefetch_only_alone = true}},
  {{.op = kNormBackward},  // layer_norm:781: 91 -> 91
   kSumming},

  // Two packs of float32 make the residual norms spill registers.
  {{.op = kAddNormForward, .types = kFloat32, .with = kDropout},  // dropout_add_layer_norm:1024 float32: 77 -> 93
   {.cost_of_packs = {1, 3}, .l2_prefetch = false}},
  {{.op = kAddNormForward, .types = kFloat32},  // add_rms_norm:1024 float32: 75 -> 95
   {.cost_of_packs = {1, 3}, .plain_walk = 16, .uneven_walk = 16}},
  {{.op = kAddNormForward, .without = kBranch | kQuantized},  // add_rms_norm:1023: 80 -> 88
   kLight},
  // From here on, four packs need eight warps, and three packs are faster even in a lone block.
  {{.op = kAddNormForward, .from_width = 7169, .with = kDropout},  // dropout_add_layer_norm:7680, H100: 88 -> 97
   with_dropout({.l2_prefetch = false}, 1)},
  {{.op = kAddNormForward, .from_width = 1024, .with = kDropout | kTotal},  // 32768x4096: 87 -> 89
   with_dropout({})},
  {{.op = kAddNormForward, .with = kDropout},  // dropout_add_layer_norm:4352: 62 -> 91
   with_dropout({.l2_prefetch = false})},
  // Without a second array to write, instructions bound these as much as memory does.
  {{.op = kAddNormForward, .without = kTotal},  // No benchmark.
   {.l2_prefetch = false, .most_stages = 2}},
  {{.op = kAddNormForward},  // No benchmark.
   {.deep_pipeline_bytes = 64}},

  // With a third input, a second pack gains less.
  {{.op = kAddNormBackward, .types = k16Bit, .with = kTotal | kCentered},  // GPT-2's, 768 wide: 77 -> 89
   {.cost_of_packs = {2.25, 3.5}, .block_threads = 256, .most_ragged_threads = 1024,
    .l2_prefetch = false}},
  {{.op = kAddNormBackward, .types = k16Bit, .without = kCentered},  // No benchmark.
   {.block_threads = 256, .most_ragged_threads = 1024, .l2_prefetch_only_alone = true}},
  {{.op = kAddNormBackward, .types = k16Bit},  // dropout_add_layer_norm:4352: 86 -> 94
   {.block_threads = 256, .most_ragged_threads = 1024, .l2_prefetch = false}},
  {{.op = kAddNormBackward},  // dropout_add_layer_norm:1024 float32: 109 -> 109
   kSumming},

  {{.op = kGatedNormForward},  // gated_rms_norm:128, H100: 90 -> 101
   kLight},
  // Two packs spill registers.
  {{.op = kGatedNormBackward},  // gated_rms_norm:128, H100: 75 -> 94
   {.cost_of_packs = {1, 3}, .block_threads = 256, .l2_prefetch = false, .most_stages = 2}},
  // Each walk starts by loading its tables.
  {{.op = kRotatedNormForward},  // rms_norm_rope:64x1024x32x64, H100: 87 -> 90
   {.block_threads = 256, .l2_prefetch = false, .most_stages = 2}},
  {{.op = kRotatedNormBackward},  // rms_norm_rope:64x1024x16x128, H100: 88 -> 91
   {.l2_prefetch = false}},
  {{.op = kSandwichForward},  // sandwich:1152, H100: 95 -> 98
   {.most_stages = 2, .plain_walk = 4, .uneven_walk = 4}},
  {{.op = kSandwichBackward},  // sandwich:1152, H100: 96 -> 96
   kSumming},
  {{.op = kGateForward},  // swiglu:28672, H100: 94 -> 100
   {.l2_prefetch = false, .plain_walk = 4, .uneven_walk = 4}},
  {{.op = kGateBackward, .without = kColumnSums},  // swiglu:28672, H100: 94 -> 100
   {.l2_prefetch = false, .plain_walk = 2, .uneven_walk = 2}},

  {{.op = kDropoutForward, .with = kActivation, .without = kDropout},  // GPT-2's GELU: 83 -> 92
   {.cost_of_packs = {2.5, 3.5, 4.5, 5}, .plain_walk = 4, .uneven_walk = 4}},
  // Setting up the mask makes a team slower to start, so it takes more rows.
  {{.op = kDropoutForward, .with = kActivation},  // bias_gelu_dropout:4096: 80 -> 85
   {.l2_prefetch = false, .plain_walk = 16, .uneven_walk = 16}},
  {{.op = kDropoutForward},  // dropout_add:4096: 90 -> 97
   {.deep_pipeline_bytes = 64, .plain_walk = 16, .uneven_walk = 16}},

  {{.op = kDropoutBackward, .with = kActivation | kColumnSums},  // bias_gelu_dropout:4096: 75 -> 90
   {.cost_of_packs = {2.5, 3.5, 5.8, 8}, .block_threads = 256, .l2_prefetch = false,
    .most_stages = 2}},
  {{.op = kDropoutBackward, .with = kActivation},  // No benchmark.
   {.l2_prefetch = false, .plain_walk = 16, .uneven_walk = 16}},
  {{.op = kDropoutBackward, .with = kColumnSums},  // No benchmark.
   kSumming},
  {{.op = kDropoutBackward, .types = k16Bit},  // dropout_add:4096: 86 -> 97
   kLight},
  {{.op = kDropoutBackward},  // dropout_add:4096 float32: 91 -> 93
   {.deep_pipeline_bytes = 64, .plain_walk = 16, .uneven_walk = 16}},

  {{.op = kSoftmaxForward, .types = k16Bit, .from_width = 40, .without = kBias},  // log_softmax:50257: 64 -> 77
   softmax({.uneven_walk = 8, .ragged_walk = 8, .cluster_walk = 8})},
  // Instructions bound shorter 16-bit rows.
  {{.op = kSoftmaxForward, .types = k16Bit, .without = kBias},  // softmax:33: 58 -> 62
   softmax({.l2_prefetch = false, .uneven_walk = 32, .ragged_walk = 32})},
  // On shorter float32 rows, a team needs more rows to pay for its start.
  {{.op = kSoftmaxForward, .types = kFloat32, .from_width = 96, .without = kBias | kWhere},  // softmax:781 float32: 83 -> 95
   softmax({.deep_pipeline_bytes = 64, .uneven_walk = 8, .ragged_walk = 4})},
  {{.op = kSoftmaxForward},  // masked_softmax:512x16x128x128: 90 -> 92
   softmax({.deep_pipeline_bytes = 64, .uneven_walk = 8, .ragged_walk = 8})},

  {{.op = kSoftmaxBackward, .with = kColumnSums},  // No benchmark.
   kSumming},
  {{.op = kSoftmaxBackward, .types = kFloat32},  // softmax:4096 float32: 86 -> 100
   softmax({.cost_of_packs = {1, 3}, .uneven_walk = 4, .ragged_walk = 4, .cluster_walk = 8})},
  {{.op = kSoftmaxBackward, .without = kRagged},  // softmax:100000: 86 -> 92
   softmax({.most_quad_packs = 3, .uneven_walk = 2})},
  {{.op = kSoftmaxBackward},  // log_softmax:50257: 90 -> 95
   softmax({.most_quad_packs = 3, .uneven_walk = 2, .ragged_walk = 4, .cluster_walk = 8})},

  // A fixed number, so that a row's loss has the same bits in any batch.
  {{.op = kCrossEntropyForward},  // cross_entropy:128256: 90 -> 90
   {.reduce_packs = 32}},
  {{.op = kCrossEntropyBackward},  // cross_entropy:128256: 92 -> 98
   kLight},
  {{.op = kCrossEntropyWithGradient},  // The kernel alone at 50,257 classes, H100: 80 -> 87
   softmax({.uneven_walk = 8, .ragged_walk = 8, .cluster_walk = 8})},
  {{.op = kSoftCrossEntropyForward, .from_width = 4096},  // soft_cross_entropy:128256, H100: 101 -> 101
   {.reduce_packs = 32}},
  {{.op = kSoftCrossEntropyForward},  // soft_cross_entropy:1000, H100: 87 -> 91
   {.reduce_packs = 16}},
  {{.op = kSoftCrossEntropyBackward},  // soft_cross_entropy:1000, H100: 84 -> 102
   {.cost_of_packs = {1, 3}, .plain_walk = 4, .uneven_walk = 16, .ragged_walk = 16}},

  // An L2 prefetch gains by keeping reads and writes apart, and here nothing is written.
  {{.op = kMomentsForward},  // var_mean:4096: 88 -> 100
   {.l2_prefetch = false}},
  // With no parameters to load, a team starts at no cost.
  {{.op = kMomentsBackward},  // var_mean:4096: 86 -> 94
   {.plain_walk = 2, .uneven_walk = 2, .ragged_walk = 8}},
};
// clang-format on

inline constexpr Tuning kTuning{
    .rows = kRows,
    // A block's reduction costs each thread as much as several rows, so each should have ten or
    // more.
    .resident = {.threads = 256, .row_bytes = 64, .block_bytes = 96 << 10},
    .small_resident = {.threads = 128, .row_bytes = 64, .block_bytes = 48 << 10},
    // With one input, half the bytes still give each thread enough rows.
    .one_input_resident = {.threads = 160, .row_bytes = 64, .block_bytes = 48 << 10},
    // Fewer threads need less scratch memory, which may make room for one more block.
    .few_threads_resident = {.threads = 128, .row_bytes = 64, .block_bytes = 96 << 10},
    .pair = {.threads = 256, .row_bytes = 64, .block_bytes = 0},
    .grid = {.threads = 256, .row_bytes = 128, .block_bytes = 0},
    .streamed = {.threads = 256, .row_bytes = 128, .block_bytes = 96 << 10, .whole_rows = true},
    // A pass that waits for no other block does best in short blocks, which go through memory in
    // order.
    .applied = {.threads = 256, .row_bytes = 128, .block_bytes = 0, .whole_rows = true}};

}  // namespace jaxnorm::gpu::sm90
