// How a row operation sees its arrays.
//
// The last axis is the row. One of the others is *walked*: no parameter varies along it, so whoever
// takes consecutive steps along it reads the parameters once and sums their gradients locally. All
// remaining axes together number the *groups*.
#pragma once

#include "common/buffer.h"
#include "common/row_summaries.h"

namespace jaxnorm {

inline constexpr int kMaxGroupAxes = 6;

struct GroupStrides {
  int64_t of_axis[kMaxGroupAxes] = {};

  JAXNORM_INLINE int64_t operator[](int axis) const { return of_axis[axis]; }
};

struct RowLayout {
  int64_t width = 0;
  int64_t steps = 0;        // The length of the walked axis.
  int64_t step_stride = 0;  // In rows.
  int64_t groups = 1;
  int group_axes = 0;  // Innermost first.
  int64_t group_size[kMaxGroupAxes] = {};
  GroupStrides first_row;
  int64_t whole_width = width;  // With the parts that other devices have.
  RowSplit split;

  JAXNORM_INLINE int64_t rows() const { return groups * steps; }

  // For a group that exists. `Index` lets the GPU divide in 32 bits.
  template <typename Index, typename Strides>
  JAXNORM_INLINE int64_t offset(Index group, const Strides& strides) const {
    if (group_axes == 0) return 0;
    int64_t total = 0;
#ifdef JAXNORM_ON_GPU
#pragma unroll 1
#endif
    for (int axis = 0; axis < group_axes - 1; ++axis) {
      const Index size = static_cast<Index>(group_size[axis]);
      total += static_cast<int64_t>(group % size) * strides[axis];
      group /= size;
    }
    return total + static_cast<int64_t>(group) * strides[group_axes - 1];
  }
};

// An array that broadcasts against x and is constant along the walked axis.
struct Parameter : Buffer {
  GroupStrides strides;
  int column_stride = 1;  // 0 when one number serves the whole row.
};

}  // namespace jaxnorm
