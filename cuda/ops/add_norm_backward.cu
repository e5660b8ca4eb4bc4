// Bias, dropout, gate, residual and norm, backward.
#include "cuda/ops/branch.cuh"
#include "cuda/ops/norm_backward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct AddNormBackwardOp : NormGradient<Variant> {
  enum { kDtotal = NormGradient<Variant>::kNormStreams, kBranchX };
  static constexpr int kStreams = Variant::kGeneral ? kBranchX + 1 : kDtotal + 1;
  static constexpr unsigned kParts = Variant::kGeneral   ? kEveryPart & ~kActivation
                                     : Variant::kHasBias ? kUsualLayerParts
                                                         : 0;
  static constexpr int kMaxPacks = max_packs<typename Variant::Types>(2, 1);

  DropoutBackward add;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    BranchGradient<kParts, kBranchX, NormBackward::kSums, Walk> branch(walk, add);
    this->pull_back(walk, [&](Held& d) {
      if (add.dtotal) {
        const Held dtotal = walk.read(kDtotal);
        unrolled<Held::kSize>([&](int i) { d[i] += dtotal[i]; });
      }
      if (this->norm.dx) walk.write(this->norm.dx, d);
      branch.emit(walk, d);
    });
    branch.store_sums(walk);
  }
};

}  // namespace

void run(const AddNormBackward& fused, Workspace workspace, Stream stream) {
  const DropoutBackward& add = fused.add;
  const NormBackward& norm = fused.norm;
  const Buffer streams[] = {norm.x, norm.dy, add.dtotal, add.branch.x};
  const Buffer results[] = {norm.dx, add.dx};
  const auto sums = fused.sums();
  const RowJob job{
      .layout = norm.layout,
      .arithmetic = arithmetic_type(norm.x.dtype),
      .streams = streams,
      .results = results,
      .sums = sums,
      .summaries = fused.reaches_total() ? 1 : 0,
      .tuning = size_of(norm.x.dtype) == 2 ? kAddNormBackwardTuning : kColumnSumTuning};
  const bool usual = fused.reaches_total() && is_usual(norm) && !add.branch.x &&
                     !(parts_of(add) & ~(norm.centered ? kUsualLayerParts : 0));
  with_norm_variant(norm, {norm.x, norm.dy, add.dtotal, add.dx}, usual,
                    [&]<typename Variant>(Variant) {
                      run_rows(AddNormBackwardOp<Variant>{{norm, fused.reaches_total()}, add}, job,
                               workspace, stream);
                    });
}

}  // namespace jaxnorm::gpu
