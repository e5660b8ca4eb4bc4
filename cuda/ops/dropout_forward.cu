// Dropout with a bias, and with an activation or a gate and a residual, forward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/branch.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

constexpr unsigned kAloneParts = kBias | kActivation | kMask;
constexpr unsigned kAddedParts = kBias | kGate | kMask;

template <typename StoredTypes, unsigned kParts>
struct DropoutForwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kX, kResidual };
  static constexpr int kStreams = kParts == kAloneParts ? 1 : 2;
  static constexpr int kMaxPacks = max_packs<Types>(kParts == kAloneParts ? 4 : 2, 2);
  static constexpr bool kNeverNarrow = true;

  DropoutForward add;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    BranchValue<kParts, Walk> branch(walk, add.branch);
    while (walk.next_row()) {
      const bool adds = kStreams > 1 && (Types::kUniform || add.residual);
      walk.write(add.total, branch.add_to(adds ? walk.read(kResidual) : Held{}, walk.read(kX)));
    }
  }
};

}  // namespace

void run(const DropoutForward& add, Workspace workspace, Stream stream) {
  if (!add.total) return;
  const Buffer streams[] = {add.branch.x, add.residual};
  const RowJob job{
      .layout = add.layout,
      .arithmetic = arithmetic_type(add.total.dtype),
      .streams = streams,
      .results = {&add.total, 1},
      .sums = {},
      .summaries = 0,
      .tuning = add.branch.activation != Activation::kNone ? kActivationTuning : kDropoutTuning};
  with_types(
      {add.branch.x, add.residual, add.total},
      !(parts_of(add.branch) & ~(add.residual ? kAddedParts : kAloneParts)),
      [&]<typename Types>(Types) {
        add.residual ? run_rows(DropoutForwardOp<Types, kAddedParts>{add}, job, workspace, stream)
                     : run_rows(DropoutForwardOp<Types, kAloneParts>{add}, job, workspace, stream);
      },
      [&]<typename Types>(Types) {
        run_rows(DropoutForwardOp<Types, kEveryPart>{add}, job, workspace, stream);
      });
}

}  // namespace jaxnorm::gpu
