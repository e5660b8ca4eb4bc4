// Cross-entropy with soft labels, backward.
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes>
struct SoftCrossEntropyBackwardOp {
  using Problem = SoftCrossEntropyBackward;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<>;
  enum { kLogits, kLabels, kInputs };
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(2, 2),
                                     .quads = false,
                                     .masks_overhang = true};

  SoftCrossEntropyBackward loss;
  SoftCap<Real> cap;
  Smoothing<Real> smoothing;

  explicit SoftCrossEntropyBackwardOp(const SoftCrossEntropyBackward& loss)
      : loss(loss), cap(loss.classes.soft_cap), smoothing(loss.classes) {}

  template <BasicRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    constexpr int kSize = Fragment::kSize;
    const SavedExpSums& saved = loss.classes.saved;
    RowReader<Rows, Real, 3> statistics(rows,
                                        {saved.maximum.data, saved.log_sum.data, loss.mass.data});
    RowReader<Rows, Real, 2> cotangents(rows, {loss.dloss.data, loss.dlogsumexp.data});

    while (rows.next_row()) {
      const auto numbers = statistics.read(rows);
      const auto given = cotangents.read(rows);
      const Real maximum = numbers[0], log_sum = numbers[1], dloss = given[0];
      const Real of_probability = fma(dloss, numbers[2], given[1]);
      Fragment z = rows.read(kLogits), d;
      const Fragment label = rows.read(kLabels);
      if (cap) unrolled<kSize>([&](int i) { z[i] = cap.logit(cap.tanh(z[i])); });
      const auto log_probability = [&](int i) { return (z[i] - maximum) - log_sum; };

      if (loss.dlabels) {
        unrolled<kSize>(
            [&](int i) { d[i] = smoothing.label_gradient(label[i], log_probability(i), dloss); });
        rows.write(loss.dlabels, dloss == 0 ? Fragment{} : d);
      }
      if (!loss.dlogits) continue;
      unrolled<kSize>([&](int i) {
        const Real p = Math<Real>::exp2(fma(z[i] - maximum, kLog2E<Real>, log_sum * -kLog2E<Real>));
        d[i] = fma(p, of_probability, smoothing(label[i]) * -dloss);
      });
      if (cap) {
        unrolled<kSize>([&](int i) {
          const Real tanh = z[i] * cap.inverse;
          d[i] *= fma(-tanh, tanh, Real{1});
        });
      }
      rarely(dloss == 0 && given[1] == 0, [&] { d = {}; });
      rows.write(loss.dlogits, d);
    }
  }
};

}  // namespace

void run(const SoftCrossEntropyBackward& loss, Workspace workspace, Stream stream) {
  const Classes& classes = loss.classes;
  const Buffer inputs[] = {classes.logits, classes.labels},
               results[] = {loss.dlogits, loss.dlabels};
  const RowJob job{.op = RowOp::kSoftCrossEntropyBackward,
                   .layout = classes.layout,
                   .dtype = classes.logits.dtype,
                   .inputs = inputs,
                   .results = results};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(SoftCrossEntropyBackwardOp<Types>(loss), job, workspace, stream);
  };
  with_types({classes.logits, classes.labels}, true, launch, launch);
}

}  // namespace jaxnorm::gpu
