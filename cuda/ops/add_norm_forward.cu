// Bias, dropout, gate, residual and norm, forward.
#include "cuda/ops/branch.cuh"
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant, bool kQuantized>
struct AddNormForwardOp : Normaliser<Variant, kQuantized> {
  enum { kX, kResidual, kStreams };
  static constexpr unsigned kParts = Variant::kGeneral   ? kBias | kGate | kMask
                                     : Variant::kHasBias ? kUsualLayerParts
                                                         : 0;
  static constexpr int kMaxPacks = max_packs<typename Variant::Types>(kParts ? 2 : 3, 2);

  DropoutForward add;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    BranchValue<Walk::kIsDirect ? kParts & ~kMask : kParts, Walk> branch(walk, add.branch);
    this->normalise(walk, [&] {
      const Held total = branch.add_to(walk.read(kResidual), walk.read(kX));
      if (add.total) walk.write(add.total, total);
      return total.template rounded<typename Variant::Types>(add.residual.dtype);
    });
  }
};

const RowTuning& tuning_for(const AddNormForward& fused, unsigned parts) {
  if (fused.add.branch.x.dtype == Dtype::kFloat32)
    return parts & kMask ? kWideBusyAddNormTuning : kWideAddNormTuning;
  if (!parts && !fused.norm.quantization) return kPlainTuning;
  return fused.add.total ? kBusyAddNormTuning : kBusyNormTuning;
}

}  // namespace

void run(const AddNormForward& fused, Workspace workspace, Stream stream) {
  const DropoutForward& add = fused.add;
  const NormForward& norm = fused.norm;
  const unsigned parts = parts_of(add.branch);
  const Buffer streams[] = {add.branch.x, add.residual};
  const Buffer results[] = {add.total, norm.y, norm.quantization.values};
  const Parameter parameters[] = {norm.affine.scale, norm.affine.bias, add.branch.bias};
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = streams,
                   .results = results,
                   .sums = {},
                   .summaries = norm.summaries(),
                   .tuning = tuning_for(fused, parts),
                   .parameters = parameters,
                   .suits_direct = !(parts & kMask)};
  const bool usual = !(parts & ~(norm.centered ? kUsualLayerParts : 0));
  with_normaliser(
      norm, {add.branch.x, add.residual, norm.y}, usual, [&]<typename Variant, bool kQuantized>() {
        run_rows(AddNormForwardOp<Variant, kQuantized>{Normaliser<Variant, kQuantized>(norm), add},
                 job, workspace, stream);
      });
}

}  // namespace jaxnorm::gpu
