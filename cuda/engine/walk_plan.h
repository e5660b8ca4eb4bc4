// What the host tells a row kernel.
#pragma once

#include "common/row_layout.h"
#include "common/row_workspace.h"
#include "cuda/engine/sum_parts.h"
#include "cuda/tuning/row_plan.h"

namespace jaxnorm::gpu {

// A kernel for one type takes its first streams, up to this many, to be present.
inline constexpr int kSureStreams = 2;

// The inputs of x's shape, and where each lies in a stage of the queue, which is a warp's.
struct Streams {
  template <typename Types>
  JAXNORM_INLINE bool has(int stream) const {
    return (Types::kUniform && stream < kSureStreams) || buffer[stream];
  }

  Buffer buffer[kMaxStreams];
  int slot_offset[kMaxStreams];
  int stage_bytes;
  int queue_bytes;
  int64_t elements;          // In each buffer.
  int64_t last_safe_offset;  // Up to here, all of a thread's packs can be copied whole.
  bool vectorized;           // Whether packs may move as whole vectors.
};

// One request to L2 for all that a block reads in one step. Memory serves that better than the same
// bytes asked for thread by thread, by 6% of Hopper's bandwidth.
//
// A block with a long walk asks for its own step after the newest in its queue. Otherwise it asks
// for the current step of a block that will start later, so that none of its rows come singly.
struct Bursts {
  struct Stream {
    const char* start;
    int element_bytes;
    uint32_t bytes;
  };

  int count;
  uint32_t teams_ahead;  // 0 for a block's own rows.
  uint64_t last_offset;  // Beyond this, a burst would leave the buffers.
  Stream of[kMaxStreams];
};

struct WalkPlan {
  RowLayout layout;
  RowTiling tiling;
  Streams streams;
  Bursts bursts;
  Parameter last_read;
  uint32_t walkers;  // For each group.
  int sharers;
  bool has_runs;   // Whether a warp's rows are neighbours, of which the first starts a pack.
  int team_shift;  // threadIdx.x >> team_shift numbers the teams of a block.
  int short_walk;  // Every walker takes this many rows, and the first `long_walks` one more.
  uint32_t long_walks;
  int64_t row_step;
  int64_t element_step;
  int64_t lookahead;    // From the current row to the newest in the queue, in elements.
  int known_summaries;  // Under Join::kWorkspace: how many of them earlier launches have merged.
  SummaryTable summaries;
  void* partial_sums[kMaxSums];  // Null where this launch stores none.
};

}  // namespace jaxnorm::gpu
