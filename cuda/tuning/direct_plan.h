// Launch plans for direct row kernels (engine/direct_walk.cuh).
#pragma once

#include <optional>

#include "cuda/tuning/row_plan.h"

namespace jaxnorm::gpu {

inline constexpr int kFewestDirectPacks = 2;
// Every row reads them from L1. A walk keeps them in registers.
inline constexpr int kMostDirectParameterBytes = 96 << 10;

// A row must have the same bits in any batch. So a form whose sums have another order than a walk's
// is chosen by the width alone.
enum class DirectForm {
  kLikeWalk,  // The same threads hold the same columns.
  kNarrow,    // The smallest team, with two packs each where a walk's threads have one.
  kCluster,   // Smaller tiles, for operations without parameters.
};

struct DirectTiling {
  DirectForm form;
  int packs;
  int team;
  int tiles;
  int block_threads;
  bool allows_bursts = true;

  int tile_width() const { return team * packs * kPackSize; }
  int teams_in_block() const { return block_threads / team; }
};

// Nothing if the rows are better walked, as `walked` says.
std::optional<DirectTiling> plan_direct(const RowLayout& layout, const RowTiling& walked,
                                        bool has_cluster_form, const DeviceLimits& limits);

// Whether a call is so small that its time is latency, and not bytes.
bool is_brief(const RowLayout& layout, const DirectTiling& tiling, const DeviceLimits& limits);

}  // namespace jaxnorm::gpu
