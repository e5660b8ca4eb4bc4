// Softmax and log-softmax over an inner axis, forward.
#include "cuda/columns/op.cuh"
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"

namespace jaxnorm::gpu {
namespace {

template <typename StoredTypes, int kColumns, bool kIsSpecialized>
struct InnerSoftmaxForwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summary = ExpSum<Real>;
  enum { kX, kInputs };
  static constexpr int kVector = kColumns, kBlocks = 3;
  static constexpr bool kSpecialized = kIsSpecialized;

  InnerSoftmaxForward problem;

  template <typename Slab>
  JAXNORM_DEVICE void operator()(Slab& slab) const {
    const Real scale = problem.scale;
    const auto of_part = [&] {
      PerColumn<Summary, kVector> each{};
      slab.for_rows([&](auto row) {
        const auto x = row.read(kX);
        unrolled<kVector>([&](int e) {
          // One exponential serves both cases: it shrinks the sum, or it is the new term.
          const Real logit = rounded_product(x[e], scale), gap = logit - each[e].maximum;
          const Real ratio = Math<Real>::exp2(abs(gap) * -kLog2E<Real>);
          each[e] = gap > 0 ? Summary{logit, fma(each[e].sum, ratio, Real{1})}
                            : Summary{each[e].maximum, each[e].sum + ratio};
        });
      });
      Summary exps = slab.reduce_columns(each);
      if (exps.maximum == kInfinity<Real>) exps.sum = kNan<Real>;
      return exps;
    };
    Summary exps;
    if (!slab.reduce(problem, exps, of_part) || !problem.y) return;

    const auto numbers = slab.spread(
        [&] { return array_of(exps.maximum, problem.log ? exps.log_sum() : 1 / exps.sum); });
    slab.for_rows([&](auto row) {
      auto z = row.read(kX);
      unrolled<kVector>([&](int e) { z[e] = rounded_product(z[e], scale); });
      if (problem.log) {
        unrolled<kVector>([&](int e) { z[e] = (z[e] - numbers[0][e]) - numbers[1][e]; });
      } else {
        unrolled<kVector>([&](int e) { z[e] = exp_below(z[e], numbers[0][e]) * numbers[1][e]; });
      }
      row.write(problem.y, z);
    });
  }
};

}  // namespace

void run(const InnerSoftmaxForward& softmax, Workspace workspace, Stream stream) {
  const ColumnJob job{.layout = softmax.layout,
                      .inputs = {&softmax.x, 1},
                      .results = {&softmax.y, 1},
                      .reduces = true,
                      .applies = bool{softmax.y}};
  run_columns<InnerSoftmaxForwardOp>(softmax, job, workspace, stream);
}

}  // namespace jaxnorm::gpu
