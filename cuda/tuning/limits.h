// The bounds within which plans are made: the kernels' own, and a device's.
#pragma once

#include "cuda/tuning/overrides.h"

namespace jaxnorm::gpu {

// Eight elements are one 16-byte vector of a 16-bit type, and one call of Philox.
inline constexpr int kPackSize = 8;
inline constexpr int kMaxPacks = 4;  // That a thread holds of a row.
// 512 threads leave each 128 registers.
inline constexpr int kMaxBlockThreads = 512;
inline constexpr int kMaxClusterBlocks = 16;
// Rows in a team's queue: the current one and those on their way.
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 3;
// Lanes whose packs are neighbours: 128 bytes of a 16-bit type.
inline constexpr int kRunLanes = 8;
// With several packs for each thread, so small a team is *narrow*, and has kernels of its own.
inline constexpr int kMinTeam = 4;
// What reductions and cluster messages may take beside a plan's own shared memory.
inline constexpr int kStaticSharedBytes = 3072;

// How the blocks that share a row or a channel pool their summaries.
enum class Join {
  kNone,       // One block has it all, or the operation has nothing to pool.
  kCluster,    // Directly, while the values stay on chip.
  kWorkspace,  // Between launches, each of which reads the values again.
};

struct DeviceLimits {
  int warp_size;
  int multiprocessors;
  int shared_bytes_per_block;
  int cache_bytes;     // L2.
  int cluster_blocks;  // 1 on a card without clusters.
};

// How far ahead blocks ask L2 for what later blocks will read, over all of a launch's inputs: more
// than arrives during one wait for memory, and little enough to stay beside the results.
inline int read_ahead_bytes(const DeviceLimits& limits) {
  return overridden(Override::ahead_kilobytes, limits.cache_bytes / 10 >> 10) << 10;
}

}  // namespace jaxnorm::gpu
