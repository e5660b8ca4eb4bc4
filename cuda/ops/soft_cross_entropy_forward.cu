// Cross-entropy with soft labels, forward.
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct SoftCrossEntropyForwardOp {
  using Problem = SoftCrossEntropyForward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = ClassSums<Real>;
  enum { kLogits, kLabels, kInputs };

  SoftCrossEntropyForward loss;
  SoftCap<Real> cap;
  Smoothing<Real> smoothing;

  explicit SoftCrossEntropyForwardOp(const SoftCrossEntropyForward& loss)
      : loss(loss), cap(loss.classes.soft_cap), smoothing(loss.classes) {}

  template <typename Fragment>
  JAXNORM_DEVICE void add(Summary& sums, uint32_t inside, Fragment z, Fragment target) const {
    constexpr int kSize = Fragment::kSize;
    if (cap) unrolled<kSize>([&](int i) { z[i] = cap.logit(cap.tanh(z[i])); });
    if (smoothing.spread > 0) unrolled<kSize>([&](int i) { target[i] = smoothing(target[i]); });
    z.mask(inside, -kInfinity<Real>);
    target.mask(inside, 0);

    const Real maximum = largest_of(z, sums.exps.maximum);
    const Real sum = sum_of<kSize>([&](int i) { return exp_below(z[i], maximum); });
    Real half_gap = 0;
    unrolled<kSize>([&](int i) {
      if (target[i] != 0) half_gap = fma(fma(z[i], Real{-0.5}, maximum / 2), target[i], half_gap);
    });
    sums = {{maximum, fma(sums.exps.sum, exp_below(sums.exps.maximum, maximum), sum)},
            sums.mass + sum_of<kSize>([&](int i) { return target[i]; }),
            sums.half_gap_below(maximum) + half_gap};
  }

  JAXNORM_DEVICE Unused look_up(int64_t) const { return Unused(); }

  JAXNORM_DEVICE void finish(int64_t row, Summary sums, Unused) const { loss.finish(row, sums); }
};

}  // namespace

void run(const SoftCrossEntropyForward& loss, Workspace workspace, Stream stream) {
  const Classes& classes = loss.classes;
  const Buffer inputs[] = {classes.logits, classes.labels};
  const RowJob job{.op = RowOp::kSoftCrossEntropyForward,
                   .layout = classes.layout,
                   .dtype = classes.logits.dtype,
                   .inputs = inputs,
                   .summaries = 1};
  const auto launch = [&]<typename Types>(Types) {
    reduce_rows(SoftCrossEntropyForwardOp<Types>(loss), job, workspace, stream);
  };
  with_types({classes.logits, classes.labels}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
