// Cross-entropy, backward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct CrossEntropyBackwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kLogits, kStreams };
  static constexpr int kMaxPacks = max_packs<Types>(4, 2);
  static constexpr int kSoloPacks = max_packs<Types>(3, 2);
  static constexpr bool kMasksOverhang = true;  // Nothing is summed.

  CrossEntropyBackward loss;
  SoftCap<Real> cap;
  Real smoothing;
  Real spread;

  explicit CrossEntropyBackwardOp(const CrossEntropyBackward& loss)
      : loss(loss),
        cap(loss.classes.soft_cap),
        smoothing(loss.classes.smoothing),
        spread(loss.classes.smoothing / loss.classes.layout.width) {}

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    const Classes& classes = loss.classes;
    RowReader<Walk, Real, 4> saved(walk, {classes.saved.maximum.data, classes.saved.log_sum.data,
                                          loss.dloss.data, loss.dlogsumexp.data});
    RowReader<Walk, int32_t, 1> labels(walk, {classes.labels.data});

    while (walk.next_row()) {
      const auto numbers = saved.read(walk);
      const int32_t label = labels.read(walk)[0];
      const Real maximum = numbers[0], shift = numbers[1] * -kLog2E<Real>;
      const ClassWeights<Real> weights(classes, smoothing, spread, label, numbers[2], numbers[3]);
      const auto gradients = [&](auto logit) {
        Held d;
        unrolled<Held::kSize>([&](int i) {
          const Real p = Math<Real>::exp2(fma(logit(i) - maximum, kLog2E<Real>, shift));
          d[i] = fma(p, weights.of_probability, -weights.of_class);
        });
        walk.at_column(label, [&](int i) { d[i] -= weights.of_label; });
        return d;
      };
      Held x = walk.read(kLogits), d;
      if (weights.is_zero) {
        d = {};
      } else if (cap) {
        unrolled<Held::kSize>([&](int i) { x[i] = cap.tanh(x[i]); });
        d = gradients([&](int i) { return cap.logit(x[i]); });
        unrolled<Held::kSize>([&](int i) { d[i] *= fma(-x[i], x[i], Real{1}); });
      } else {
        d = gradients([&](int i) { return x[i]; });
      }
      walk.write(loss.dlogits, d);
    }
  }
};

}  // namespace

void run(const CrossEntropyBackward& loss, Workspace workspace, Stream stream) {
  const RowJob job{.layout = loss.classes.layout,
                   .arithmetic = arithmetic_type(loss.dlogits.dtype),
                   .streams = {&loss.classes.logits, 1},
                   .results = {&loss.dlogits, 1},
                   .sums = {},
                   .summaries = 0,
                   .tuning = kPlainTuning};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(CrossEntropyBackwardOp<Types>(loss), job, workspace, stream);
  };
  with_types({loss.dlogits}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
