// The row engine's tuning, as data.
#pragma once

namespace jaxnorm::gpu {

struct RowTuning {
  // A thread's fixed work for each row (reductions, addresses), as so many packs' worth.
  double row_cost_in_packs;
  // For teams of a warp or less.
  int block_threads;
  // What each thread keeps on its way from memory.
  int prefetch_bytes;
  // The most rows that a team takes. Short walks keep the grid's accesses close together in memory,
  // which is worth 7% of Hopper's bandwidth, but each walk starts by loading its parameters.
  int plain_walk;   // When that start is cheap,
  int uneven_walk;  // with idle lanes, or parameters that miss the first cache,
  int costly_walk;  // and when it is slow, or no other block is there to hide it.
};

// Accuracy sets this bound: a thread adds a walk's terms of a column sum one after another.
inline constexpr int kLongestWalk = 1024;

inline constexpr RowTuning kForwardTuning{.row_cost_in_packs = 1.5,
                                          .block_threads = 128,
                                          .prefetch_bytes = 64,
                                          .plain_walk = 4,
                                          .uneven_walk = 16,
                                          .costly_walk = kLongestWalk};

// Every walk stores a part of each column sum, so there should be few.
inline constexpr RowTuning kBackwardTuning{.row_cost_in_packs = 1.5,
                                           .block_threads = 256,
                                           .prefetch_bytes = 128,
                                           .plain_walk = kLongestWalk,
                                           .uneven_walk = kLongestWalk,
                                           .costly_walk = kLongestWalk};

}  // namespace jaxnorm::gpu
