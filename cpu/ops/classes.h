// What the forms of cross-entropy share: a tile's logits, and their sums.
#pragma once

#include "common/cross_entropy.h"
#include "cpu/ops/logits.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// cap(logits + bias)
template <typename Real>
class ClassLogits {
 public:
  ClassLogits(const auto& walk, const Classes& classes, const Parameter& bias = {})
      : cap(classes.soft_cap), has_bias_(bias), input_(classes.logits), bias_(walk, bias) {}

  const Real* operator()(Tile tile) {
    if (!cap && !has_bias_) return input_(tile);
    return derived_(tile, [&](Real* z) {
      const Real *x = input_(tile), *bias = bias_(tile);
      for_vectors<Real>(tile.size, [=, cap = cap](auto at) {
        at.store(z, cap ? cap(at(x) + at(bias)) : at(x) + at(bias));
      });
    });
  }

  const SoftCap<Real> cap;

 private:
  const bool has_bias_;
  Input<Real> input_;
  Columns<Real> bias_;
  Derived<Real> derived_;
};

// `weight(place)` gives the logits' weights, whose sum is `mass`. A weight of 0 hides even -inf.
template <typename Real>
ClassSums<Real> class_sums(const auto& walk, Tile tile, const Real* z, Real mass, auto weight) {
  const Real maximum = max_of<Real>(tile.size, kLowest<Real>, [=](auto at) { return at(z); });
  const auto next = walk.after(tile);
  const auto both = sum_two<Real>(tile.size, [=](auto at, auto& exps, auto& half_gaps) {
    next.fetch(at.index);
    const Vector<Real> half_below = at(z) * Real{0.5} - maximum / 2, own = at.inside(weight(at));
    exps += at.inside(Math<Real>::exp2(half_below * (2 * kLog2E<Real>)));
    half_gaps -= (own == 0 ? own : half_below) * own;
  });
  return {{maximum, both.first}, mass, both.second};
}

// Takes the current row's sums, and stores its loss. False if the caller is to skip the row.
template <typename Real>
bool measure(auto& walk, const CrossEntropyForward& loss, ClassLogits<Real>& logits,
             ClassSums<Real>& sums) {
  const Classes& classes = loss.classes;
  const Real per_class = 1 / static_cast<Real>(classes.layout.whole_width);
  const auto of_tile = [&](Tile tile) {
    return class_sums(walk, tile, logits(tile), tile.size * per_class,
                      [=](auto) { return splat(per_class); });
  };
  if (!walk.reduce(sums, of_tile)) return false;
  // The task with the label's tile, since another may be overwriting its own by now.
  const int32_t label = classes.labels.as<int32_t>()[walk.row()];
  const int32_t column = classes.column_of(label);
  walk.at_column(column, [&](Tile tile) {
    loss.finish(walk.row(), sums, label, [&] { return logits(tile)[column - tile.column]; });
  });
  return true;
}

// That of the current row, for an integer label.
template <typename Real>
void write_gradient(auto& walk, const Buffer& dlogits, ClassLogits<Real>& logits, Real maximum,
                    Real log_sum, int32_t label, ClassWeights<Real> weights) {
  const Real shift = log_sum * -kLog2E<Real>;
  walk.for_tiles([&](Tile tile) {
    const auto write = [&](auto value) { walk.write(dlogits, tile, value); };
    if (weights.is_zero) return write([](auto) { return Vector<Real>{}; });
    const Real* z = logits(tile);
    const int place = greater<int64_t>(-1, lesser<int64_t>(label - tile.column, kTileWidth));
    const auto gradient = [=](auto at) {
      const auto p = Math<Real>::exp2((at(z) - maximum) * kLog2E<Real> + shift);
      const Vector<Real> d = p * weights.of_probability - weights.of_class;
      if (static_cast<unsigned>(place - at.index) >= kLanes<Real>) return d;
      return lane_numbers<Real>() == place - at.index ? d - weights.of_label : d;
    };
    if (!logits.cap) return write(gradient);
    write([=, cap = logits.cap](auto at) { return gradient(at) * cap.slope_at(at(z)); });
  });
}

template <auto kInFloat, auto kInDouble, typename Problem>
void run_classes(const Problem& loss, std::span<const Buffer> inputs, int summaries,
                 Workspace workspace, const Threads& threads) {
  const Classes& classes = loss.classes;
  const RowJob job{.layout = classes.layout,
                   .arithmetic = arithmetic_type(classes.logits.dtype),
                   .inputs = inputs,
                   .sums = {},
                   .summaries = summaries};
  run_rows<kInFloat, kInDouble>(loss, job, workspace,
                                threads.keeping_subnormals(classes.soft_cap > kHugeCap));
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
