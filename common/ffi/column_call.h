// A call to the column engines. Every array has the five axes of common/column_layout.h.
#pragma once

#include "common/column_layout.h"
#include "common/ffi/call.h"

namespace jaxnorm {

class ColumnCall : public Call {
 public:
  // What an array has one value for. A bit marks each axis of size 1.
  enum Per : uint32_t { kElement = 0, kChannel = 0b10010, kGroup = 0b11010, kRow = 0b11100 };

  ColumnCall(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
             xla::ffi::Dictionary attributes)
      : Call(operands, results, attributes) {
    require(shape_.size() == 5, operands_.entry[0].name, "must have five axes");
  }

  ColumnLayout layout() const { return {shape_[0], shape_[1], shape_[2], shape_[3], shape_[4]}; }

  // Each of these is false if the call has no such buffer.
  Buffer operand(std::string_view name, Per per, Dtypes dtypes) {
    return checked(operands_.take(name), per, dtypes);
  }
  Buffer result(std::string_view name, Per per, Dtypes dtypes) {
    return checked(results_.take(name), per, dtypes);
  }

  // An operand that all outer indices may share.
  Table table(std::string_view name, Per per, Dtypes dtypes) {
    const Entry* entry = operands_.take(name);
    if (!entry) return {};
    const bool shared = entry->shape.size() > 0 && entry->shape[0] == 1;
    const Buffer buffer = checked(entry, per | shared, dtypes);
    return {buffer, shared ? 0 : entry->shape[1] * entry->shape[2] * entry->shape[3]};
  }
};

}  // namespace jaxnorm
