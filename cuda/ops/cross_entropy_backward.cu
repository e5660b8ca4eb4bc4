// Cross-entropy, backward.
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct CrossEntropyBackwardOp {
  using Problem = CrossEntropyBackward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kLogits, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(4, 2),
                                     .thread_per_row_packs = max_packs<Types>(3, 2),
                                     .masks_overhang = true};

  CrossEntropyBackward loss;
  SoftCap<Real> cap;
  Smoothing<Real> smoothing;

  explicit CrossEntropyBackwardOp(const CrossEntropyBackward& loss)
      : loss(loss), cap(loss.classes.soft_cap), smoothing(loss.classes) {}

  template <WalkingRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    const Classes& classes = loss.classes;
    RowReader<Rows, Real, 4> saved(rows, {classes.saved.maximum.data, classes.saved.log_sum.data,
                                          loss.dloss.data, loss.dlogsumexp.data});
    RowReader<Rows, int32_t, 1> labels(rows, {classes.labels.data});

    while (rows.next_row()) {
      const auto numbers = saved.read(rows);
      const int32_t label = labels.read(rows)[0];
      const Real maximum = numbers[0], shift = numbers[1] * -kLog2E<Real>;
      const ClassWeights<Real> weights(classes, smoothing, label, numbers[2], numbers[3]);
      const auto gradients = [&](auto logit) {
        Fragment d;
        unrolled<Fragment::kSize>([&](int i) {
          const Real p = Math<Real>::exp2(fma(logit(i) - maximum, kLog2E<Real>, shift));
          d[i] = fma(p, weights.of_probability, -weights.of_class);
        });
        subtract_at(d, rows.bit_of(label), weights.of_label);
        return d;
      };
      Fragment x = rows.read(kLogits), d;
      if (weights.is_zero) {
        d = {};
      } else if (cap) {
        unrolled<Fragment::kSize>([&](int i) { x[i] = cap.tanh(x[i]); });
        d = gradients([&](int i) { return cap.logit(x[i]); });
        unrolled<Fragment::kSize>([&](int i) { d[i] *= fma(-x[i], x[i], Real{1}); });
      } else {
        d = gradients([&](int i) { return x[i]; });
      }
      rows.write(loss.dlogits, d);
    }
  }
};

}  // namespace

void run(const CrossEntropyBackward& loss, Workspace workspace, Stream stream) {
  const RowJob job{.op = RowOp::kCrossEntropyBackward,
                   .layout = loss.classes.layout,
                   .dtype = loss.dlogits.dtype,
                   .inputs = {&loss.classes.logits, 1},
                   .results = {&loss.dlogits, 1}};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(CrossEntropyBackwardOp<Types>(loss), job, workspace, stream);
  };
  with_types({loss.dlogits}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
