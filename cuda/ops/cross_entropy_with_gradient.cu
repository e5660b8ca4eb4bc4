// Cross-entropy and its gradient, while a row is on chip.
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"
#include "cuda/rows/op.cuh"

namespace jaxnorm::gpu {
namespace {

// A bias takes the general kernel.
template <typename StoredTypes>
struct CrossEntropyWithGradientOp {
  using Problem = CrossEntropyWithGradient;
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<ClassSums<Real>>;
  enum { kLogits, kInputs };
  static constexpr bool kBiased = !Types::kUniform;
  static constexpr RowTraits kTraits{.types = Types::kClass,
                                     .max_packs = max_packs<Types>(4, 3),
                                     .direct = Direct::kWithCluster,
                                     .quads = false,
                                     .masks_overhang = true,
                                     .resident_threads = kBiased ? kMaxBlockThreads : 768};

  CrossEntropyWithGradient loss;
  SoftCap<Real> cap;
  Smoothing<Real> smoothing;

  explicit CrossEntropyWithGradientOp(const CrossEntropyWithGradient& loss)
      : loss(loss), cap(loss.classes.soft_cap), smoothing(loss.classes) {}

  JAXNORM_INLINE ParameterList<1> parameters() const { return {&loss.bias}; }

  template <BasicRows Rows>
  JAXNORM_DEVICE void operator()(Rows& rows) const {
    using Fragment = typename Rows::Fragment;
    constexpr int kSize = Fragment::kSize;
    const auto [biases] = ColumnParameter::all_of(*this);
    const auto bias = columns_if<kBiased>(rows, biases);
    RowReader<Rows, Real, 3> cotangents(rows,
                                        {loss.dloss.data, loss.dlogsumexp.data, loss.dsquare.data});
    RowReader<Rows, int32_t, 1> labels(rows, {loss.classes.labels.data});

    while (rows.next_row()) {
      const int32_t given = labels.read(rows)[0];
      const int64_t label = loss.classes.has(given) ? given : kNoColumn;
      Fragment z = rows.read(kLogits);
      if (kBiased) unrolled<kSize>([&](int i) { z[i] += bias[i]; });
      if (cap) unrolled<kSize>([&](int i) { z[i] = cap.logit(cap.tanh(z[i])); });
      z.mask(rows.inside(), -kInfinity<Real>);

      // z turns into the tile's exponentials, unless the cap's slope still needs it.
      ClassSums<Real> row, tile;
      bool has_exps = false;
      const auto of_cluster = [&] {
        const Real maximum = rows.team().max(largest_of(z, kLowest<Real>));
        tile = weighed(rows, z, label, maximum);
        tile.exps.sum = cap ? sum_of<kSize>([&](int i) { return exp_below(z[i], maximum); })
                            : sum_of<kSize>([&](int i) { return z[i] = exp_below(z[i], maximum); });
        has_exps = !cap;
        tile.exps.sum = rows.team().sum(tile.exps.sum);
        return rows.reduce_cluster(tile);
      };
      const bool is_merged = rows.reduce(row, of_cluster);
      const auto d = cotangents.read(rows);
      if (!is_merged) continue;
      if (rows.rank_in_row() == 0 && rows.has_row()) loss.losses.store(rows.row(), row, {});
      if (!loss.dlogits) continue;

      const ClassWeights<Real> weights(smoothing, row, d[0], d[1], d[2]);
      const Real factor = weights.of_probability * Math<Real>::reciprocal(row.exps.sum);
      if (weights.is_zero) {
        z = {};
      } else if (has_exps) {
        const Real own = factor * exp_below(tile.exps.maximum, row.exps.maximum);
        unrolled<kSize>([&](int i) { z[i] = fma(z[i], own, -weights.of_class); });
        rows.at_column(label, [&](int i) { z[i] -= weights.of_label; });
      } else {
        uint32_t is_label = 0;
        rows.at_column(label, [&](int i) { is_label = 1u << i; });
        unrolled<kSize>([&](int i) {
          const Real tanh = cap ? z[i] * cap.inverse : 0;
          z[i] = fma(exp_below(z[i], row.exps.maximum), factor, -weights.of_class);
          if (is_label >> i & 1) z[i] -= weights.of_label;
          z[i] *= fma(-tanh, tanh, Real{1});
        });
      }
      rows.write(loss.dlogits, z);
    }
  }

 private:
  static constexpr int64_t kNoColumn = -(int64_t{1} << 32);  // Not even in an overhang.

  // The team's sums over the target. Its exponentials are left out.
  template <BasicRows Rows, typename Fragment>
  JAXNORM_DEVICE ClassSums<Real> weighed(Rows& rows, const Fragment& z, int64_t label,
                                         Real maximum) const {
    ClassSums<Real> sums{{maximum, 0}};
    const auto half_gap = [&](int i) { return fma(z[i], Real{-0.5}, maximum / 2); };
    if (smoothing.spread > 0) {
      const uint32_t inside = rows.inside();
      sums.mass = __popc(inside) * smoothing.spread;
      sums.half_gap = sum_of<Fragment::kSize>(
          [&](int i) { return inside >> i & 1 ? half_gap(i) * smoothing.spread : 0; });
    }
    rows.at_column(label, [&](int i) {
      sums.mass += smoothing.kept;
      sums.half_gap += smoothing.kept * half_gap(i);
    });
    rows.team().sum_both(sums.mass, sums.half_gap);
    return sums;
  }
};

}  // namespace

void run(const CrossEntropyWithGradient& loss, Workspace workspace, Stream stream) {
  const Classes& classes = loss.classes;
  const RowJob job{.op = RowOp::kCrossEntropyWithGradient,
                   .layout = classes.layout,
                   .dtype = classes.logits.dtype,
                   .inputs = {&classes.logits, 1},
                   .results = {&loss.dlogits, 1},
                   .summaries = 1};
  const auto launch = [&]<typename Types>(Types) {
    run_rows(CrossEntropyWithGradientOp<Types>(loss), job, workspace, stream);
  };
  with_types({classes.logits}, !loss.bias, launch, launch);
}

}  // namespace jaxnorm::gpu
