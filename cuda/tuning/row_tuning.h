// The row engine's tuning, as data.
#pragma once

namespace jaxnorm::gpu {

struct RowTuning {
  // A thread's time for one row, with 1 to 4 packs, in any unit.
  double cost_of_packs[4];
  // For teams of a warp or less.
  int block_threads;
  // Whether blocks ask for their rows in bursts. That lengthens one warp's path through each row.
  bool bursts;
  // With bursts, a thread whose share of a row is smaller than this keeps two rows on their way,
  // not one.
  int prefetch_bytes;
  // The most rows that a team takes. Short walks keep the grid's accesses close together in memory,
  // which is worth 7% of Hopper's bandwidth, but each walk starts by loading its parameters.
  int plain_walk;   // When that start is cheap,
  int uneven_walk;  // when idle lanes, uncached parameters or a lack of other blocks make it count,
  int costly_walk;  // and when it is slow: with ragged rows, and in clusters.
};

// Accuracy sets this bound: a thread adds a walk's terms of a column sum one after another.
inline constexpr int kLongestWalk = 1024;

inline constexpr RowTuning kForwardTuning{.cost_of_packs = {2.5, 3.5, 4.5, 5.5},
                                          .block_threads = 128,
                                          .bursts = true,
                                          .prefetch_bytes = 32,
                                          .plain_walk = 4,
                                          .uneven_walk = 16,
                                          .costly_walk = kLongestWalk};

// Drawing a mask makes a walk slower to start.
inline constexpr RowTuning kDropoutTuning{.cost_of_packs = {2.5, 3.5, 4.5, 5.5},
                                          .block_threads = 128,
                                          .bursts = true,
                                          .prefetch_bytes = 64,
                                          .plain_walk = 16,
                                          .uneven_walk = 16,
                                          .costly_walk = kLongestWalk};

// For norms with dropout or quantisation, which instructions bound as much as memory does.
inline constexpr RowTuning kBusyForwardTuning{.cost_of_packs = {2.5, 3.5, 4.5, 5.5},
                                              .block_threads = 128,
                                              .bursts = false,
                                              .prefetch_bytes = 64,
                                              .plain_walk = kLongestWalk,
                                              .uneven_walk = kLongestWalk,
                                              .costly_walk = kLongestWalk};

// Every walk stores a part of each column sum, so there should be few.
inline constexpr RowTuning kBackwardTuning{.cost_of_packs = {2.5, 3.5, 5.8, 8},
                                           .block_threads = 256,
                                           .bursts = true,
                                           .prefetch_bytes = 32,
                                           .plain_walk = kLongestWalk,
                                           .uneven_walk = kLongestWalk,
                                           .costly_walk = kLongestWalk};

}  // namespace jaxnorm::gpu
