// The scale and bias of a norm over an inner axis, which vary from row to row.
#pragma once

#include "common/column_norm.h"
#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {

// A resident slab copies them to shared memory, so a barrier must come before their first use.
template <typename Real, bool kUsed>
class RowAffine {
 public:
  template <typename Slab>
  JAXNORM_DEVICE RowAffine(const ColumnInput& in, const Slab& slab)
      : numbers_{start_of(in.scale, slab.outer()), start_of(in.bias, slab.outer())},
        offset_(in.scale ? in.scale_offset : 1) {
    if (kUsed) slab.copy_row_numbers(numbers_);
  }

  JAXNORM_DEVICE Real scale(int row) const { return offset_ + at(0, row); }
  JAXNORM_DEVICE Real bias(int row) const { return at(1, row); }

 private:
  JAXNORM_DEVICE static const Real* start_of(const Table& table, int64_t outer) {
    return table ? table.as<Real>() + outer * table.outer_stride : nullptr;
  }

  JAXNORM_DEVICE Real at(int which, int row) const {
    return numbers_[which] ? numbers_[which][row] : 0;
  }

  const Real* numbers_[2];
  Real offset_;
};

}  // namespace jaxnorm::gpu
