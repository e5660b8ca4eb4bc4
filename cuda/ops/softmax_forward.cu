// Softmax and log-softmax, forward.
#include "cuda/engine/rows.cuh"
#include "cuda/ops/logits.cuh"
#include "cuda/ops/ops.h"
#include "cuda/ops/variants.cuh"

namespace jaxnorm::gpu {
namespace {

// Without a bias to hold, half as many threads again fit a multiprocessor.
template <typename StoredTypes, bool kBiased>
struct SoftmaxForwardOp {
  using Types = StoredTypes;
  using Real = typename Types::Real;
  using Summaries = std::tuple<ExpSum<Real>>;
  enum { kX, kStreams };
  static constexpr int kMaxPacks = max_packs<Types>(4, 3);
  static constexpr int kSoloPacks = kBiased ? 3 : kMaxPacks;
  static constexpr int kResidentThreads = kBiased ? kMaxBlockThreads : 768;
  static constexpr bool kMasksOverhang = true;
  static constexpr Direct kDirect = kBiased ? Direct::kNever : Direct::kWithTiles;

  LogitsSource<Real> logits;
  bool log;
  Buffer y;
  SavedExpSums saved;

  template <typename Walk>
  JAXNORM_DEVICE void operator()(Walk& walk) const {
    using Held = typename Walk::Held;
    constexpr int kSize = Held::kSize;
    const auto bias = columns_if<kBiased>(walk, logits.bias);
    const uint32_t kept = walk.kept(logits.where);
    const Real scale = logits.scale_in(walk);
    const RowWriter<Walk, Real, 2> stats(walk, {saved.maximum.data, saved.log_sum.data});

    while (walk.next_row()) {
      Held z = walk.read(kX);
      if (logits.cap) {
        unrolled<kSize>(
            [&](int i) { z[i] = logits.cap.logit(logits.cap.tanh(z[i] * scale), bias[i]); });
      } else if (kBiased || scale != 1) {
        unrolled<kSize>([&](int i) { z[i] = fma(z[i], scale, bias[i]); });
      }
      z.mask(kept, -kInfinity<Real>);

      // Softmax turns z into the tile's exponentials. Log-softmax keeps it.
      ExpSum<Real> row, tile;
      bool has_tile = false;
      const auto of_pool = [&] {
        const Real maximum = walk.team().max(largest_of(z, kLowest<Real>));
        const Real sum =
            log ? sum_of<kSize>([&](int i) { return exp_below(z[i], maximum); })
                : sum_of<kSize>([&](int i) { return z[i] = exp_below(z[i], maximum); });
        has_tile = true;
        tile = {maximum, walk.team().sum(sum)};
        return walk.pool(tile);
      };
      if (!walk.summarize(row, of_pool)) continue;
      const Real log_sum = log || saved.log_sum ? row.log_sum() : 0;
      stats.write(walk, {row.maximum, log_sum});
      if (!Types::kUniform && !y) continue;

      if (__builtin_expect(!row.is_regular(), false)) {
        z = Held::filled(kNan<Real>);
        z.mask(kept, log ? -kInfinity<Real> : 0);
      } else if (log) {
        unrolled<kSize>([&](int i) { z[i] = (z[i] - row.maximum) - log_sum; });
      } else {
        Real factor = Math<Real>::reciprocal(row.sum);
        if (!has_tile) {
          unrolled<kSize>([&](int i) { z[i] = exp_below(z[i], row.maximum); });
        } else if (Walk::kHasTiles) {
          factor *= exp_below(tile.maximum, row.maximum);
        }
        unrolled<kSize>([&](int i) { z[i] *= factor; });
      }
      walk.write(y, z);
    }
  }
};

const RowTuning& tuning_for(const SoftmaxForward& softmax) {
  const Logits& logits = softmax.logits;
  if (logits.bias) return kGeneralSoftmaxTuning;
  if (size_of(logits.x.dtype) == 2)
    return softmax.layout.width < kShortSoftmaxWidth ? kShortSoftmaxTuning : kSoftmaxTuning;
  const bool wide = logits.x.dtype == Dtype::kFloat32 && softmax.layout.width >= kWideSoftmaxWidth;
  return wide && !logits.where ? kWideSoftmaxTuning : kGeneralSoftmaxTuning;
}

}  // namespace

void run(const SoftmaxForward& softmax, Workspace workspace, Stream stream) {
  const Logits& logits = softmax.logits;
  const RowJob job{.layout = softmax.layout,
                   .arithmetic = arithmetic_type(logits.x.dtype),
                   .streams = {&logits.x, 1},
                   .results = {&softmax.y, 1},
                   .sums = {},
                   .summaries = 1,
                   .tuning = tuning_for(softmax),
                   .last_read = logits.last_key,
                   .where = logits.where};
  const auto launch = [&]<bool kBiased, typename Types>(Types) {
    const LogitsSource<typename Types::Real> source(logits);
    run_rows(SoftmaxForwardOp<Types, kBiased>{source, softmax.log, softmax.y, softmax.saved}, job,
             workspace, stream);
  };
  const auto general = [&](auto types) { launch.template operator()<true>(types); };
  const auto specialised = [&](auto types) {
    logits.bias ? general(types) : launch.template operator()<false>(types);
  };
  with_types({logits.x, softmax.y}, bool{softmax.y}, specialised, general);
}

}  // namespace jaxnorm::gpu
