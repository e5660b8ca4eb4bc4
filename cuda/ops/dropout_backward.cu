// Dropout with a bias, and with an activation or a gate, backward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/branch.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

constexpr unsigned kLinearParts = kBias | kMask;
constexpr unsigned kActivatedParts = kBias | kActivation | kMask;

template <typename StoredTypes, unsigned kParts>
struct DropoutBackwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kDtotal, kX };
  static constexpr int kStreams = kParts == kLinearParts ? 1 : 2;
  static constexpr int kMaxPacks = max_packs<Types>(kParts == kLinearParts ? 4 : 2, 1);
  static constexpr bool kNeverNarrow = true;

  DropoutBackward add;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    BranchGradient<kParts, kX, 0, Walk> branch(walk, add);
    while (walk.next_row()) branch.emit(walk, walk.read(kDtotal));
    branch.store_sums(walk);
  }
};

}  // namespace

void run(const DropoutBackward& add, Workspace workspace, Stream stream) {
  const Buffer streams[] = {add.dtotal, add.branch.x};
  const bool sums = add.sums[DropoutBackward::kDbias] || add.sums[DropoutBackward::kDgate];
  const RowTuning& computes_much = sums ? kBusyColumnSumTuning : kActivationTuning;
  const RowTuning& computes_little = sums                             ? kColumnSumTuning
                                     : size_of(add.dtotal.dtype) == 2 ? kPlainTuning
                                                                      : kDropoutTuning;
  const RowJob job{.layout = add.layout,
                   .arithmetic = arithmetic_type(add.dtotal.dtype),
                   .streams = streams,
                   .results = {&add.dx, 1},
                   .sums = add.sums,
                   .summaries = 0,
                   .tuning = add.branch.x ? computes_much : computes_little};
  with_types(
      {add.dtotal, add.branch.x, add.dx}, !(parts_of(add) & ~kActivatedParts),
      [&]<typename Types>(Types) {
        add.branch.x
            ? run_rows(DropoutBackwardOp<Types, kActivatedParts>{add}, job, workspace, stream)
            : run_rows(DropoutBackwardOp<Types, kLinearParts>{add}, job, workspace, stream);
      },
      [&]<typename Types>(Types) {
        run_rows(DropoutBackwardOp<Types, kEveryPart>{add}, job, workspace, stream);
      });
}

}  // namespace jaxnorm::gpu
