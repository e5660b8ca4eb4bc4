// An operation's inputs, a tile at a time and in the arithmetic's type.
//
// Values of that type are read in place. Others are converted into scratch memory and kept there,
// so a row of one tile is converted once, and its parameters once for the whole walk.
#pragma once

#include "common/row_layout.h"
#include "cpu/engine/tile.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

template <typename Real>
class Window {
 protected:
  Window(const Buffer& buffer, Real absent) : buffer_(buffer), absent_(absent) {}

  JAXNORM_INLINE const Buffer& buffer() const { return buffer_; }

  JAXNORM_INLINE const Real* run_at(int64_t offset, int size) {
    if (!buffer_) return repeat(absent_, size);
    if constexpr (sizeof(Real) == 4) {
      if (buffer_.dtype != Dtype::kFloat32) {
        if (offset != held_) widen(buffer_.dtype, buffer_.as<uint16_t>() + offset, size, values());
        held_ = offset;
        return values();
      }
    }
    return buffer_.as<Real>() + offset;
  }

  // Once for each walk.
  [[gnu::noinline]] Real number_at(int64_t offset) { return *run_at(offset, 1); }

  JAXNORM_INLINE const Real* repeat(Real value, int size) {
    if (repeated_ < size) fill(value, size);
    return values();
  }

 private:
  // Once for each walk, so it stays out of the row's code.
  [[gnu::noinline]] void fill(Real value, int size) {
    for_vectors<Real>(size, [&](auto at) { at.store(values(), splat(value)); });
    repeated_ = size;
  }

  JAXNORM_INLINE Real* values() { return scratch_.values; }

  const Buffer buffer_;
  const Real absent_;
  int64_t held_ = -1;
  int repeated_ = 0;
  Scratch<Real> scratch_;
};

// An array of x's shape. An absent one gives zeros.
template <typename Real>
class Input : Window<Real> {
 public:
  explicit Input(const Buffer& buffer) : Window<Real>(buffer, 0) {}

  JAXNORM_INLINE const Real* operator()(Tile tile) {
    return this->run_at(tile.offset_in(this->buffer()), tile.size);
  }
};

// A parameter's values for the walk's rows, or `absent` if there is none.
template <typename Real>
class Columns : Window<Real> {
 public:
  template <typename Walk>
  Columns(const Walk& walk, const Parameter& parameter, Real absent = 0)
      : Window<Real>(parameter, absent),
        offset_(walk.offset_in(parameter)),
        uniform_(parameter && parameter.column_stride == 0),
        number_(uniform_ ? this->number_at(offset_) : 0) {}

  JAXNORM_INLINE const Real* operator()(Tile tile) {
    return uniform_ ? this->repeat(number_, tile.size)
                    : this->run_at(offset_ + tile.column, tile.size);
  }

 private:
  const int64_t offset_;
  const bool uniform_;
  const Real number_;
};

// Values that an operation computes for a tile and needs in more than one pass.
template <typename Real>
class Derived {
 public:
  template <typename Fill>
  JAXNORM_INLINE const Real* operator()(Tile tile, Fill fill) {
    if (tile.offset != held_) fill(scratch_.values);
    held_ = tile.offset;
    return scratch_.values;
  }

 private:
  int64_t held_ = -1;
  Scratch<Real> scratch_;
};

}  // namespace jaxnorm::cpu::JAXNORM_ISA
