// What the row engine's walks, RowWalk, DirectWalk and SoloWalk, have in common.
#pragma once

#include "common/moments.h"
#include "common/row_layout.h"
#include "cuda/core/cluster.cuh"
#include "cuda/core/team.cuh"
#include "cuda/engine/row_numbers.cuh"

namespace jaxnorm::gpu {

template <typename Real>
struct WalkStorage {
  typename Team<Real>::Storage team;
  ClusterMail::Storage mail;
  int64_t burst_lead;  // In elements. Only one thread needs it, so it takes no register.
};
static_assert(sizeof(WalkStorage<double>) <= kStaticSharedBytes);

// Whether an operation copes with a neighbouring row's values in its partial packs.
template <typename Op>
constexpr bool kMasksOverhang = false;
template <typename Op>
  requires requires { Op::kMasksOverhang; }
constexpr bool kMasksOverhang<Op> = Op::kMasksOverhang;

// `walk.columns(parameter)`, or zeros that take no registers in a kernel without that parameter.
template <bool kUsed, typename Walk>
JAXNORM_DEVICE auto columns_if(const Walk& walk, const Parameter& parameter) {
  if constexpr (kUsed) {
    return walk.columns(parameter);
  } else {
    return typename Walk::Held{};
  }
}

}  // namespace jaxnorm::gpu
