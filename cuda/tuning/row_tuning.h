// The row engine's tuning, as data.
#pragma once

#include "cuda/tuning/limits.h"

namespace jaxnorm::gpu {

// Accuracy sets this bound: a thread adds a walk's terms of a column sum one after another.
inline constexpr int kLongestWalk = 1024;

struct RowTuning {
  // A thread's time for one row, with 1 to 4 packs, in any unit.
  double cost_of_packs[4] = {2.5, 3.5, 4.5, 5.5};
  int most_narrow_packs = kMaxPacks;
  // For teams of a warp or less.
  int block_threads = 128;
  // For a tile of a row that a cluster holds. Several small blocks on a multiprocessor hide each
  // other's wait for their clusters.
  int tile_threads = 256;
  // A row that needs too many of those takes the most tiles that a cluster has, or else the fewest.
  bool fills_cluster = false;
  // A ragged row that needs more threads is read twice: its walkers come in sixteens, which so few
  // clusters cannot share out evenly.
  int most_ragged_threads = 2048;
  // Whether blocks ask for their rows in bursts. That lengthens one warp's path through each row.
  bool bursts = true;
  bool bursts_only_alone = false;  // Only if a block has a multiprocessor to itself.
  // With bursts, a thread whose share of a row is smaller than this keeps two rows on their way,
  // not one.
  int prefetch_bytes = 32;
  int most_stages = kMaxStages;
  // The most rows that a team takes. Short walks keep the grid's accesses close together in memory,
  // which is worth 7% of Hopper's bandwidth, but each walk starts by loading its parameters.
  int plain_walk = kLongestWalk;
  int uneven_walk = kLongestWalk;  // With idle lanes, uncached parameters, or no other blocks.
  int ragged_walk = kLongestWalk;  // When 8 does not divide the width.
  int cluster_walk = kLongestWalk;
  int full_narrow_walk = kLongestWalk;  // A further bound, for narrow teams with the most packs.
};

inline constexpr RowTuning kPlainTuning{.most_ragged_threads = 4096,
                                        .plain_walk = 4,
                                        .uneven_walk = 16,
                                        .ragged_walk = 16,
                                        .full_narrow_walk = 4};
// Bursts keep reads and writes apart. With no writes, they cost 12%.
inline constexpr RowTuning kReadOnlyTuning{.bursts = false};
// A walk has nothing to load when it starts.
inline constexpr RowTuning kMomentsBackwardTuning{
    .plain_walk = 2, .uneven_walk = 2, .ragged_walk = 8};
// Two parameters are slow to load for a ragged row.
inline constexpr RowTuning kLayerNormTuning{
    .most_ragged_threads = 4096, .plain_walk = 4, .uneven_walk = 16, .full_narrow_walk = 8};

// Softmax has little to load when a walk starts, and few registers.
constexpr RowTuning for_softmax(RowTuning tuning) {
  tuning.tile_threads = 128;
  tuning.fills_cluster = true;
  tuning.most_ragged_threads = kMaxClusterBlocks * kMaxBlockThreads;
  tuning.plain_walk = 2;
  return tuning;
}
inline constexpr RowTuning kSoftmaxTuning =
    for_softmax({.uneven_walk = 8, .ragged_walk = 8, .cluster_walk = 8});
inline constexpr RowTuning kGeneralSoftmaxTuning =
    for_softmax({.prefetch_bytes = 64, .uneven_walk = 8, .ragged_walk = 8});
// Instructions bound 16-bit rows below this width.
inline constexpr int kShortSoftmaxWidth = 40;
inline constexpr RowTuning kShortSoftmaxTuning =
    for_softmax({.bursts = false, .uneven_walk = 32, .ragged_walk = 32});
// For float32 rows of at least this width. Shorter ones need more rows to pay for a walk's start.
inline constexpr int kWideSoftmaxWidth = 96;
inline constexpr RowTuning kWideSoftmaxTuning =
    for_softmax({.prefetch_bytes = 64, .uneven_walk = 8, .ragged_walk = 4});
inline constexpr RowTuning kSoftmaxBackwardTuning =
    for_softmax({.most_narrow_packs = 3, .uneven_walk = 2, .ragged_walk = 4, .cluster_walk = 8});
// Two float32 streams do best with one pack for each thread, and so twice the warps.
inline constexpr RowTuning kWideSoftmaxBackwardTuning =
    for_softmax({.cost_of_packs = {1, 3}, .uneven_walk = 4, .ragged_walk = 4, .cluster_walk = 8});

// Drawing a mask makes a walk slower to start.
inline constexpr RowTuning kDropoutTuning{
    .prefetch_bytes = 64, .plain_walk = 16, .uneven_walk = 16};
inline constexpr RowTuning kActivationTuning{.bursts = false, .plain_walk = 16, .uneven_walk = 16};

// Two packs of float32 make the residual norms spill registers.
inline constexpr RowTuning kWideAddNormTuning{
    .cost_of_packs = {1, 3}, .plain_walk = 16, .uneven_walk = 16};
inline constexpr RowTuning kWideBusyAddNormTuning{.cost_of_packs = {1, 3}, .bursts = false};

// For norms with dropout or quantisation, which instructions bound as much as memory does, unless
// they write a second array.
inline constexpr RowTuning kBusyNormTuning{.bursts = false, .most_stages = 2};
inline constexpr RowTuning kBusyAddNormTuning{.prefetch_bytes = 64};

// Every walk stores a part of each column sum, so there should be few.
inline constexpr RowTuning kColumnSumTuning{.cost_of_packs = {2.5, 3.5, 5.8, 8},
                                            .block_threads = 256};
inline constexpr RowTuning kWideColumnSumTuning{.cost_of_packs = {1, 3}, .block_threads = 256};
// For 16-bit types. Blocks that share a multiprocessor do better with a third stage than with
// bursts.
inline constexpr RowTuning kLayerNormBackwardTuning{
    .cost_of_packs = {2.5, 3.5, 5.9, 8}, .block_threads = 256, .bursts_only_alone = true};
inline constexpr RowTuning kRmsNormBackwardTuning{.cost_of_packs = {2.5, 3.5, 7.5, 8},
                                                  .bursts_only_alone = true};
inline constexpr RowTuning kAddNormBackwardTuning{
    .block_threads = 256, .most_ragged_threads = 1024, .bursts_only_alone = true};
inline constexpr RowTuning kBusyColumnSumTuning{
    .cost_of_packs = {2.5, 3.5, 5.8, 8}, .block_threads = 256, .bursts = false, .most_stages = 2};

}  // namespace jaxnorm::gpu
