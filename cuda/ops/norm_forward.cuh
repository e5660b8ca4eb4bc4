// Layer norm and RMS norm, forward, of whatever an operation loads.
#pragma once

#include "cuda/engine/rows.cuh"
#include "cuda/ops/norm_variant.cuh"
#include "cuda/ops/pooled_moments.cuh"
#include "cuda/ops/quantizer.cuh"

namespace jaxnorm::gpu {

template <typename Variant, bool kQuantized>
struct Normaliser {
  using Types = typename Variant::Types;
  using Real = typename Types::Real;
  using Summaries = std::conditional_t<kQuantized, std::tuple<Moments<Real>, Magnitude<Real>>,
                                       std::tuple<Moments<Real>>>;
  // Quantising or drawing a mask leaves no instructions to spare for a direct kernel.
  static constexpr Direct kDirect = kQuantized ? Direct::kNever : Direct::kWithParameters;
  static constexpr bool kNeverNarrow = kQuantized;

  NormForward norm;
  Real epsilon;
  Real scale_offset;

  explicit Normaliser(const NormForward& norm)
      : norm(norm), epsilon(norm.epsilon), scale_offset(norm.affine.scale_offset) {}

  // `load()` gives the current row, with zeros outside it.
  template <typename Walk, typename Load>
  JAXNORM_DEVICE void normalise(Walk& walk, Load load) const {
    using Held = typename Walk::Held;
    const bool centered = Variant::centered(norm.centered);
    const auto bias = columns_if<Variant::kHasBias>(walk, norm.affine.bias);
    const auto scale = walk.factors(norm.affine.scale, scale_offset);
    const Count<Real> count = walk.pool_count();
    const RowWriter<Walk, Real, 4> stats(walk, {norm.stats.mean.data, norm.stats.correction.data,
                                                norm.stats.rstd.data, norm.variance.data});
    const std::conditional_t<kQuantized, Quantizer<1, Walk>, Unused> quantizer(walk,
                                                                               norm.quantization);

    while (walk.next_row()) {
      Held x = load();
      Moments<Real> moments;
      if (!walk.summarize(moments, [&] { return pooled_moments(walk, x, centered, count); }))
        continue;
      const Real rstd = moments.rstd(epsilon);
      stats.write(walk, {moments.mean, moments.correction, rstd, moments.variance()});
      if (Variant::kGeneral && !kQuantized && !norm.y) continue;

      // A mean below the standard deviation loses nothing in `shift`, and so needs no subtraction.
      Real mean = moments.mean;
      if (centered && __builtin_expect(!(mean * mean < moments.shrunk_variance), false)) {
        unrolled<Held::kSize>([&](int i) { x[i] -= mean; });
        mean = 0;
      }
      const Real shift = -(mean + moments.correction) * rstd;
      Held y;
      unrolled<Held::kSize>([&](int i) {
        const Real normalised =
            centered || Variant::kGeneral ? fma(x[i], rstd, shift) : x[i] * rstd;
        y[i] = fma(normalised, scale[i], bias[i]);
      });
      if (Variant::kGeneral && norm.affine.activation != Activation::kNone) {
        Activations<Math<Real>>::with(norm.affine.activation, [&](auto function) {
          unrolled<Held::kSize>([&](int i) { y[i] = function.value(y[i]); });
        });
      }
      if constexpr (kQuantized) {
        quantizer.emit(walk, y);
      } else {
        walk.write(norm.y, y);
      }
    }
  }
};

// Calls `body.operator()<Variant, kQuantized>()`.
template <typename Body>
void with_normaliser(const NormForward& norm, std::initializer_list<Buffer> arrays, bool usual,
                     Body body) {
  with_norm_variant(norm, arrays, usual && (norm.y || norm.quantization),
                    [&]<typename Variant>(Variant) {
                      norm.quantization ? body.template operator()<Variant, true>()
                                        : body.template operator()<Variant, false>();
                    });
}

}  // namespace jaxnorm::gpu
