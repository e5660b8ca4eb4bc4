// gate * dropout(activation(x + bias)), forward and backward: dropout's whole work, and the loader
// and the emitter of the residual norms.
#pragma once

#include "cpu/core/math.h"
#include "cpu/engine/inputs.h"
#include "cpu/ops/mask.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// Without kActivated, only the identity is compiled.
template <typename Real, bool kActivated>
void with_activation(Activation activation, auto body) {
  using All = Activations<Math<Real>>;
  if constexpr (kActivated) {
    All::with(activation, body);
  } else {
    body(typename All::Identity{});
  }
}

// What both directions read.
template <typename Real>
struct BranchInputs {
  BranchInputs(const auto& walk, const Branch& branch)
      : activation(branch.activation),
        x(branch.x),
        bias(walk, branch.bias),
        gate(walk, branch.gate, 1),
        mask(walk, branch.dropout) {}

  Activation activation;
  Input<Real> x;
  Columns<Real> bias, gate;
  Mask<Real> mask;
};

template <typename Real, bool kActivated>
class Total {
 public:
  Total(const auto& walk, const DropoutForward& add)
      : add_(add), in_(walk, add.branch), residual_(add.residual) {}

  // Writes the tile's total if it is wanted, and shows each vector to `also(place, vector)`.
  void write(auto& walk, const Tile& tile, auto also) {
    const Real *x = in_.x(tile), *bias = in_.bias(tile), *gate = in_.gate(tile),
               *residual = residual_(tile);
    const auto drop = in_.mask(walk, tile);
    with_activation<Real, kActivated>(in_.activation, [&](auto function) {
      walk.write(add_.total, tile, [=](auto at) {
        const auto total = drop(at, function.value(at(x) + at(bias))) * at(gate) + at(residual);
        also(at, total);
        return total;
      });
    });
  }

 private:
  const DropoutForward& add_;
  BranchInputs<Real> in_;
  Input<Real> residual_;
};

// The column sums are numbered from kFirstSum.
template <typename Real, bool kActivated, int kFirstSum>
class BranchGradient {
 public:
  BranchGradient(const auto& walk, const DropoutBackward& add) : add_(add), in_(walk, add.branch) {}

  void emit(auto& walk, Tile tile, const Real* dtotal) {
    const Real *x = in_.x(tile), *bias = in_.bias(tile), *gate = in_.gate(tile);
    Real* const dbias = walk.sums(kFirstSum + DropoutBackward::kDbias, tile);
    Real* const dgate = walk.sums(kFirstSum + DropoutBackward::kDgate, tile);
    const auto drop = in_.mask(walk, tile);
    with_activation<Real, kActivated>(in_.activation, [&](auto function) {
      walk.write(add_.dx, tile, [=](auto at) {
        // A dropped x may be NaN, so a zero cotangent selects and does not multiply.
        const Vector<Real> d = drop(at, at(dtotal)), z = at(x) + at(bias), zero{};
        if (dgate) at.add_to(dgate, d == 0 ? zero : d * function.value(z));
        const Vector<Real> dx = (d == 0 ? zero : function.pull_back(z, d)) * at(gate);
        if (dbias) at.add_to(dbias, dx);
        return dx;
      });
    });
  }

 private:
  const DropoutBackward& add_;
  BranchInputs<Real> in_;
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
