// Layer norm and RMS norm, forward.
#include "cuda/ops/norm_forward.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename Variant, bool kQuantized>
struct NormForwardOp : Normaliser<Variant, kQuantized> {
  enum { kX, kStreams };
  static constexpr int kMaxPacks = max_packs<typename Variant::Types>(4, kQuantized ? 2 : 3);

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    this->normalise(walk, [&] { return walk.read(kX); });
  }
};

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
                   .tuning = norm.quantization  ? kBusyNormTuning
                             : norm.affine.bias ? kLayerNormTuning
                                                : kPlainTuning,
                   .parameters = parameters};
  with_normaliser(norm, {norm.x, norm.y}, true, [&]<typename Variant, bool kQuantized>() {
    run_rows(NormForwardOp<Variant, kQuantized>{Normaliser<Variant, kQuantized>(norm)}, job,
             workspace, stream);
  });
}

}  // namespace jaxnorm::gpu
