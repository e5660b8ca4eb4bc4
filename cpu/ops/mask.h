// The dropout mask, a tile at a time.
#pragma once

#include "common/dropout.h"
#include "cpu/core/random.h"
#include "cpu/engine/row_walk.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
class Mask {
 public:
  // Zeroes the dropped values of a tile, and scales the others.
  struct Drop {
    const uint16_t* bits;  // Null if nothing is dropped.
    LaneInt<Real> threshold;
    Real factor;

    Vector<Real> operator()(auto at, Vector<Real> values) const {
      if (!bits) return values * factor;
      return at.extended(bits) >= threshold ? values * factor : Vector<Real>{};
    }
  };

  Mask(const auto& walk, const Dropout& dropout) : dropout_(dropout, walk.layout(), walk.group()) {}

  Drop operator()(const auto& walk, Tile tile) {
    if (dropout_.threshold == 0) return {nullptr, 0, dropout_.factor};
    const int64_t row_index = dropout_.origin + walk.step() * dropout_.step_stride;
    const uint64_t index = row_index + (dropout_.by_column ? tile.column : 0);
    const int phase = index % kDrawSize, count = dropout_.by_column ? tile.size : 1;
    draw_bits(dropout_.key, index / kDrawSize, ceil_div(phase + count, kDrawSize), bits_);
    for (int i = count; i < tile.size; ++i) bits_[phase + i] = bits_[phase];
    return {bits_ + phase, static_cast<LaneInt<Real>>(dropout_.threshold), dropout_.factor};
  }

 private:
  GroupDropout<Real> dropout_;
  alignas(64) uint16_t bits_[kTileWidth + kDrawsAtOnce * kDrawSize];
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
