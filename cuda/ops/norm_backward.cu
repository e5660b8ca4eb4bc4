// Layer norm and RMS norm, backward.
#include "cuda/ops/norm_backward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant>
struct NormBackwardOp : NormGradient<Variant> {
  static constexpr int kStreams = NormGradient<Variant>::kNormStreams;
  static constexpr int kMaxPacks = max_packs<typename Variant::Types>(3, 2);
  static constexpr int kTiledPacks = lesser(kMaxPacks, 2);
  static constexpr int kSoloPacks = 2;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    this->pull_back(walk, [&](const auto& dx) { walk.write(this->norm.dx, dx); });
  }
};

const RowTuning& tuning_for(const NormBackward& norm) {
  if (norm.x.dtype == Dtype::kFloat32) return kWideColumnSumTuning;
  if (size_of(norm.x.dtype) != 2 || norm.layout.width % kPackSize != 0) return kColumnSumTuning;
  return norm.centered ? kLayerNormBackwardTuning : kRmsNormBackwardTuning;
}

}  // namespace

void run(const NormBackward& norm, Workspace workspace, Stream stream) {
  const Buffer streams[] = {norm.x, norm.dy};
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = streams,
                   .results = {&norm.dx, 1},
                   .sums = norm.sums,
                   .summaries = norm.dx ? 1 : 0,
                   .tuning = tuning_for(norm)};
  with_norm_variant(
      norm, {norm.x, norm.dy}, norm.dx && is_usual(norm), [&]<typename Variant>(Variant) {
        run_rows(NormBackwardOp<Variant>{{norm, bool{norm.dx}}}, job, workspace, stream);
      });
}

}  // namespace jaxnorm::gpu
