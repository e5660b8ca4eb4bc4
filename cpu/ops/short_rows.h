// The RMS norm's statistics of short rows, several at once.
//
// One short row would wait for its sum, two divisions and a square root for longer than it takes to
// write it.
#pragma once

#include "cpu/ops/norm_forward.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
class ShortRows {
  static constexpr int kRows = 8, kWidest = 128;

 public:
  ShortRows(const RowLayout& layout, const NormForward& norm)
      : norm_(norm),
        applies_(!norm.centered && layout.width <= kWidest && !layout.split &&
                 size_of(norm.x.dtype) == sizeof(Real)) {}

  // Like `measure`, for each of a walk's rows in turn. `xs` must read the norm's x.
  std::optional<Standardizer<Real>> operator()(auto& walk, Input<Real>& xs) {
    if (applies_) {
      if (next_ == kRows) look_ahead(walk);
      const Real variance = variances_[next_], rstd = rstds_[next_];
      ++next_;
      if (__builtin_expect(is_finite(variance), true)) {
        walk.write_number(norm_.stats.rstd, rstd);
        walk.write_number(norm_.variance, variance);
        return Standardizer<Real>(0, 0, rstd);
      }
    }
    return measure<Real>(walk, norm_, xs);
  }

 private:
  void look_ahead(const auto& walk) {
    const RowLayout& layout = walk.layout();
    const int width = layout.width, rows = lesser<int64_t>(kRows, layout.steps - walk.step());
    for (int k = 0; k < rows; ++k) {
      const int64_t offset = (walk.row() + k * layout.step_stride) * width;
      const Real* const x = norm_.x.as<Real>() + norm_.x.pitched(offset, 0);
      variances_[k] = sum_of<Real>(width, [&](auto at) { return at(x) * at(x); });
    }
    for (int k = 0; k < kRows; ++k) {
      variances_[k] /= width;
      rstds_[k] =
          1 / static_cast<Real>(__builtin_sqrt(variances_[k] + static_cast<Real>(norm_.epsilon)));
    }
    next_ = 0;
  }

  const NormForward& norm_;
  const bool applies_;
  int next_ = kRows;
  Real variances_[kRows] = {}, rstds_[kRows];
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
