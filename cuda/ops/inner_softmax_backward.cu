// Softmax and log-softmax over an inner axis, backward.
#include "cuda/columns/op.cuh"
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes, int kColumns, bool kIsSpecialized>
struct InnerSoftmaxBackwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = Sum<Real>;
  enum { kInput, kDy, kInputs };
  static constexpr int kVector = kColumns, kBlocks = 3;
  static constexpr bool kSpecialized = kIsSpecialized;

  InnerSoftmaxBackward problem;

  template <typename Slab>
  JAXNORM_DEVICE void operator()(Slab& slab) const {
    const Real scale = problem.scale;
    const auto saved = slab.spread([&] {
      return array_of(problem.maximum.real_at<Real>(slab.outer(), slab.channel()),
                      problem.log_sum.real_at<Real>(slab.outer(), slab.channel()) * -kLog2E<Real>);
    });
    const auto probabilities = [&](auto row) {
      auto p = row.read(kInput);
      if (!problem.maximum) return p;
      unrolled<kVector>([&](int e) {
        p[e] = Math<Real>::exp2(
            fma(rounded_product(p[e], scale) - saved[0][e], kLog2E<Real>, saved[1][e]));
      });
      return p;
    };
    // Where a softmax is 0 the cotangent may be anything, as that of a logarithm is.
    const auto weigh = [&](auto& d, const auto& p) {
      unrolled<kVector>([&](int e) { d[e] = p[e] == 0 ? 0 : p[e] * d[e]; });
    };

    const auto of_part = [&] {
      PerColumn<Summary, kVector> each{};
      slab.for_rows([&](auto row) {
        auto d = row.read(kDy);
        if (!problem.log) weigh(d, probabilities(row));
        unrolled<kVector>([&](int e) { each[e].value += d[e]; });
      });
      return slab.reduce_columns(each);
    };
    Summary sum;
    if (!slab.reduce(problem, sum, of_part)) return;

    const auto total = slab.spread([&] { return array_of(sum.value); })[0];
    slab.for_rows([&](auto row) {
      const auto p = probabilities(row);
      auto d = row.read(kDy);
      if (!problem.log) weigh(d, p);
      unrolled<kVector>([&](int e) { d[e] = fma(-p[e], total[e], d[e]) * scale; });
      row.write(problem.dx, d);
    });
  }
};

}  // namespace

void run(const InnerSoftmaxBackward& softmax, Workspace workspace, Stream stream) {
  const Buffer inputs[] = {softmax.input, softmax.dy};
  const ColumnJob job{.layout = softmax.layout,
                      .inputs = inputs,
                      .results = {&softmax.dx, 1},
                      .reduces = true,
                      .applies = true};
  run_columns<InnerSoftmaxBackwardOp>(softmax, job, workspace, stream);
}

}  // namespace jaxnorm::gpu
