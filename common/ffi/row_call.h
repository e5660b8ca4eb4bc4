// A call to the row engines. common/row_layout.h explains its attribute `walk_axis`.
#pragma once

#include "common/ffi/call.h"
#include "common/row_layout.h"

namespace jaxnorm {

// What an array's shape must be, given the call's.
enum class Extent {
  kFull,        // The same.
  kPerRow,      // The last axis has size 1.
  kColumnSums,  // The walked axis has size 1.
};

class RowCall : public Call {
 public:
  RowCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
          xla::ffi::Dictionary attributes);

  const RowLayout& layout() const { return layout_; }

  // Takes what a call on one device's part of each row has (common/row_summaries.h).
  void allow_split_rows();
  // From here on, the call's rows are one half of the first operand's.
  void halve_rows();

  // Each of these is false if the call has no such buffer.
  Buffer operand(std::string_view name, Extent extent, Dtypes dtypes);
  Buffer result(std::string_view name, Extent extent, Dtypes dtypes);
  Parameter parameter(std::string_view name, Dtypes dtypes);
  // One that is constant along each row.
  Parameter row_parameter(std::string_view name, Dtypes dtypes);
  // A parameter whose last axis is not the row, but holds `count` uint32 words.
  struct Words : Parameter {
    int64_t count = 0;
  };
  Words words(std::string_view name);

 private:
  SummaryArray summaries(const Entry* entry) const;
  uint32_t flat_axes(Extent extent) const;
  Parameter broadcast(const Entry& entry, Dtypes dtypes) const;
  GroupStrides group_strides(Shape shape, int64_t row_length) const;

  size_t walk_axis_;
  RowLayout layout_;
  std::array<int64_t, kMaxGroupAxes + 2> halved_shape_;
};

}  // namespace jaxnorm
