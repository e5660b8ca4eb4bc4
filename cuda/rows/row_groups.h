// Finds a row's parameters from its number, for kernels that take rows in the order of memory.
#pragma once

#include "common/row_layout.h"
#include "cuda/core/divisor.h"

namespace jaxnorm::gpu {

// With more than one group, the rows must be fewer than 2^31.
class RowGroups {
 public:
  RowGroups() = default;
  explicit RowGroups(const RowLayout& layout)
      : layout_(layout), by_step_stride_(layout.step_stride), by_steps_(layout.steps) {}

  // For a row that exists.
  JAXNORM_INLINE int64_t offset_in(const Parameter& parameter, uint32_t row) const {
    if (layout_.group_axes == 0) return 0;
    const uint32_t outer = row / by_step_stride_ / by_steps_;
    const uint32_t group = outer * layout_.step_stride + row % by_step_stride_;
    return layout_.offset(group, parameter.strides);
  }

 private:
  RowLayout layout_;
  Divisor by_step_stride_, by_steps_;
};

}  // namespace jaxnorm::gpu
