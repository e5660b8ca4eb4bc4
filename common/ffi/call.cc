#include "common/ffi/call.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace jaxnorm {
namespace {

namespace ffi = xla::ffi;

std::optional<Dtype> dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBfloat16;
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F64:
      return Dtype::kFloat64;
    case ffi::S8:
      return Dtype::kInt8;
    case ffi::F8E4M3FN:
      return Dtype::kFloat8E4m3;
    case ffi::F8E5M2:
      return Dtype::kFloat8E5m2;
    case ffi::PRED:
      return Dtype::kBool;
    case ffi::S32:
      return Dtype::kInt32;
    case ffi::U32:
      return Dtype::kUint32;
    default:
      return std::nullopt;
  }
}

std::string describe(ffi::Span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

template <typename T>
T array(ffi::ErrorOr<T> buffer) {
  Call::require(buffer.has_value(), "every operand and result", "must be an array");
  return *buffer;
}

}  // namespace

void Call::require(bool holds, std::string_view subject, std::string_view complaint) {
  if (!holds) throw std::invalid_argument(std::string(subject) + " " + std::string(complaint));
}

void Call::Entries::add(std::string_view& names, ffi::AnyBuffer buffer) {
  require(!names.empty() && count < entry.size(), "the call", "has more buffers than names");
  const std::string_view name = names.substr(0, names.find(','));
  names.remove_prefix(std::min(name.size() + 1, names.size()));
  entry[count++] = {name, buffer.untyped_data(), buffer.element_type(), buffer.dimensions(), false};
}

const Call::Entry* Call::Entries::take(std::string_view name) {
  for (size_t i = 0; i < count; ++i) {
    if (entry[i].name != name) continue;
    entry[i].taken = true;
    return &entry[i];
  }
  return nullptr;
}

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : attributes_(attributes) {
  require(!operands.empty() && !results.empty(), "the call", "needs an operand and a workspace");
  auto operand_names = attribute<std::string_view>("operands");
  for (size_t i = 0; i < operands.size(); ++i) {
    operands_.add(operand_names, array(operands.get<ffi::AnyBuffer>(i)));
  }
  auto result_names = attribute<std::string_view>("results");
  for (size_t i = 0; i + 1 < results.size(); ++i) {
    results_.add(result_names, *array(results.get<ffi::AnyBuffer>(i)));
  }
  require(operand_names.empty() && result_names.empty(), "the call", "has more names than buffers");

  shape_ = operands_.entry[0].shape;
  real_ = operands_.entry[0].type == ffi::F64 ? Dtype::kFloat64 : Dtype::kFloat32;
  require(std::ranges::find(shape_, 0) == shape_.end(), operands_.entry[0].name, "is empty");

  const ffi::AnyBuffer workspace = *array(results.get<ffi::AnyBuffer>(results.size() - 1));
  require(dtype_of(workspace.element_type()) == real_, "the workspace",
          "must have the arithmetic's type");
  workspace_ = Workspace(workspace.untyped_data(), workspace.size_bytes());
}

Dtypes Call::floats() const {
  if (real_ == Dtype::kFloat64) return {Dtype::kFloat64};
  return {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32};
}

Workspace Call::finish() {
  for (const Entries* entries : {&operands_, &results_}) {
    for (size_t i = 0; i < entries->count; ++i) {
      require(entries->entry[i].taken, entries->entry[i].name, "is unknown, or is named twice");
    }
  }
  return workspace_;
}

Buffer Call::checked(const Entry* entry, uint32_t reduced_axes, Dtypes dtypes) const {
  if (!entry) return {};
  const Buffer buffer = typed(*entry, dtypes);
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    if (entry->shape[axis] != (reduced_axes >> axis & 1 ? 1 : shape_[axis])) refuse_shape(*entry);
  }
  return buffer;
}

Buffer Call::typed(const Entry& entry, Dtypes dtypes) const {
  const std::optional<Dtype> dtype = dtype_of(entry.type);
  require(dtype && dtypes.contains(*dtype), entry.name, "has a type that this call cannot take");
  if (entry.shape.size() != shape_.size()) refuse_shape(entry);
  return {entry.data, *dtype};
}

void Call::refuse_shape(const Entry& entry) const {
  throw std::invalid_argument(std::string(entry.name) + " has the shape " + describe(entry.shape) +
                              ", which does not fit the call's " + describe(shape_));
}

}  // namespace jaxnorm
