#include "common/ffi/row_call.h"

#include <algorithm>

namespace jaxnorm {

RowCall::RowCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
                 xla::ffi::Dictionary attributes)
    : Call(operands, results, attributes) {
  const std::string_view first = operands_.entry[0].name;
  const size_t rank = shape_.size();
  require(rank >= 2 && rank - 2 <= kMaxGroupAxes, first, "has too few or too many axes");
  walk_axis_ = attribute<int64_t>("walk_axis");
  require(walk_axis_ < rank - 1, "walk_axis", "is out of range");

  layout_.width = shape_.back();
  layout_.steps = shape_[walk_axis_];
  layout_.step_stride = 1;
  for (size_t axis = rank - 1; axis-- > 0;) {
    if (axis > walk_axis_) layout_.step_stride *= shape_[axis];
    if (axis == walk_axis_) continue;
    layout_.group_size[layout_.group_axes++] = shape_[axis];
    layout_.groups *= shape_[axis];
  }
  layout_.first_row = group_strides(shape_, 1);
  layout_.whole_width = layout_.width;
}

void RowCall::allow_split_rows() {
  layout_.whole_width = attribute<int64_t>("whole_width", layout_.width);
  require(layout_.whole_width >= layout_.width, "whole_width", "is below the width");
  layout_.split = {{summaries(operands_.take("merged0")), summaries(operands_.take("merged1"))},
                   summaries(results_.take("summary"))};
  require(layout_.split.merged[0] || !layout_.split.merged[1], "merged0", "is missing");
}

SummaryArray RowCall::summaries(const Entry* entry) const {
  if (!entry) return {};
  const Buffer buffer = typed(*entry, real());
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    const int64_t size = axis + 1 < shape_.size() ? shape_[axis] : kMaxSummarySize;
    if (entry->shape[axis] != size) refuse_shape(*entry);
  }
  require(buffer.is_aligned(), entry->name, "is misaligned");
  return SummaryArray::of(buffer);
}

void RowCall::halve_rows() {
  require(layout_.width % 2 == 0, operands_.entry[0].name, "must have an even width");
  std::ranges::copy(shape_, halved_shape_.begin());
  halved_shape_[shape_.size() - 1] = layout_.width /= 2;
  shape_ = {halved_shape_.data(), shape_.size()};
}

GroupStrides RowCall::group_strides(Shape shape, int64_t row_length) const {
  GroupStrides strides;
  int64_t stride = row_length;
  int group_axis = 0;
  for (size_t axis = shape.size() - 1; axis-- > 0;) {
    if (axis != walk_axis_) strides.of_axis[group_axis++] = shape[axis] == 1 ? 0 : stride;
    stride *= shape[axis];
  }
  return strides;
}

Buffer RowCall::operand(std::string_view name, Extent extent, Dtypes dtypes) {
  return checked(operands_.take(name), flat_axes(extent), dtypes);
}

Buffer RowCall::result(std::string_view name, Extent extent, Dtypes dtypes) {
  return checked(results_.take(name), flat_axes(extent), dtypes);
}

Parameter RowCall::parameter(std::string_view name, Dtypes dtypes) {
  const Entry* entry = operands_.take(name);
  if (!entry) return {};
  const Parameter parameter = broadcast(*entry, dtypes);
  if (parameter.column_stride == 0 && entry->shape.back() != 1) refuse_shape(*entry);
  return parameter;
}

Parameter RowCall::row_parameter(std::string_view name, Dtypes dtypes) {
  const Entry* entry = operands_.take(name);
  if (!entry) return {};
  const Parameter parameter = broadcast(*entry, dtypes);
  if (entry->shape.back() != 1) refuse_shape(*entry);
  return parameter;
}

RowCall::Words RowCall::words(std::string_view name) {
  const Entry* entry = operands_.take(name);
  if (!entry) return {};
  const Words words{broadcast(*entry, Dtype::kUint32), entry->shape.back()};
  if (words.count == 0) refuse_shape(*entry);
  return words;
}

Parameter RowCall::broadcast(const Entry& entry, Dtypes dtypes) const {
  const Buffer buffer = typed(entry, dtypes);
  for (size_t axis = 0; axis + 1 < shape_.size(); ++axis) {
    const int64_t size = entry.shape[axis];
    if (size != 1 && (size != shape_[axis] || axis == walk_axis_)) refuse_shape(entry);
  }
  const int64_t columns = entry.shape.back();
  return {buffer, group_strides(entry.shape, columns), columns == layout_.width};
}

uint32_t RowCall::flat_axes(Extent extent) const {
  return extent == Extent::kFull
             ? 0
             : 1u << (extent == Extent::kPerRow ? shape_.size() - 1 : walk_axis_);
}

}  // namespace jaxnorm
