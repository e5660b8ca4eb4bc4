// The scale and bias of a norm over an inner axis, which vary from row to row.
#pragma once

#include "common/column_norm.h"
#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {

template <typename Real>
class RowAffine {
 public:
  JAXNORM_DEVICE RowAffine(const ColumnInput& in, int64_t outer)
      : scale_(start_of(in.scale, outer)),
        bias_(start_of(in.bias, outer)),
        offset_(in.scale ? in.scale_offset : 1) {}

  JAXNORM_DEVICE Real scale(int row) const {
    return offset_ + (scale_ ? load_global(scale_ + row) : 0);
  }
  JAXNORM_DEVICE Real bias(int row) const { return bias_ ? load_global(bias_ + row) : 0; }

 private:
  JAXNORM_DEVICE static const Real* start_of(const Table& table, int64_t outer) {
    return table ? table.as<Real>() + outer * table.outer_stride : nullptr;
  }

  const Real* scale_;
  const Real* bias_;
  Real offset_;
};

}  // namespace jaxnorm::gpu
