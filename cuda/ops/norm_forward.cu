// Layer norm and RMS norm, forward.
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant, bool kQuantized>
struct NormForwardOp : Normaliser<Variant, kQuantized> {
  enum { kX, kStreams };
  static constexpr int kMaxPacks = max_packs<typename Variant::Types>(4, kQuantized ? 2 : 3);
  static constexpr int kSoloPacks = kQuantized ? 0 : kMaxPacks;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    this->normalise(walk, [&] { return walk.read(kX); });
  }
};

const RowTuning& tuning_for(const NormForward& norm) {
  if (norm.quantization) return kBusyNormTuning;
  // Short rows of float32 have the time to load two parameters often.
  const bool has_time = size_of(norm.x.dtype) > 2 && norm.layout.width <= 256;
  return norm.affine.bias && !has_time ? kLayerNormTuning : kPlainTuning;
}

}  // namespace

void run(const NormForward& norm, Workspace workspace, Stream stream) {
  const Buffer results[] = {norm.y, norm.quantization.values};
  const Parameter parameters[] = {norm.affine.scale, norm.affine.bias};
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .streams = {&norm.x, 1},
                   .results = results,
                   .sums = {},
                   .summaries = norm.summaries(),
                   .tuning = tuning_for(norm),
                   .parameters = parameters};
  with_normaliser(norm, {norm.x, norm.y}, true, [&]<typename Variant, bool kQuantized>() {
    run_rows(NormForwardOp<Variant, kQuantized>{Normaliser<Variant, kQuantized>(norm)}, job,
             workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
