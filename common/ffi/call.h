// One custom call's buffers and attributes, checked as they are taken.
//
// The string attributes `operands` and `results` name the buffers that are present, in order and
// separated by commas. All have the rank of the first operand, whose shape is the call's. One more
// result follows them: the workspace.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "common/buffer.h"
#include "xla/ffi/api/ffi.h"

namespace jaxnorm {

// A set of element types.
class Dtypes {
 public:
  constexpr Dtypes(std::same_as<Dtype> auto... dtypes)
      : bits_(((1u << static_cast<int>(dtypes)) | ...)) {}

  constexpr bool contains(Dtype dtype) const { return bits_ >> static_cast<int>(dtype) & 1; }

 private:
  uint32_t bits_;
};

// Every method throws std::invalid_argument at what it cannot accept.
class Call {
 public:
  Call(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results,
       xla::ffi::Dictionary attributes);

  // The type of the arithmetic, and the types that are computed in it.
  Dtype real() const { return real_; }
  Dtypes floats() const;

  template <typename T>
  T attribute(std::string_view name) const {
    auto value = attributes_.get<T>(name);
    require(value.has_value(), name, "is missing, or is an attribute of the wrong type");
    return *value;
  }

  // For an attribute that older programs leave out.
  template <typename T>
  T attribute(std::string_view name, T otherwise) const {
    return attributes_.contains(name) ? attribute<T>(name) : otherwise;
  }

  // For enumerations that run from 0 to `last`.
  template <typename Enum>
  Enum choice(std::string_view name, Enum last) const {
    const int64_t value = attribute<int64_t>(name);
    require(value >= 0 && value <= static_cast<int64_t>(last), name, "is out of range");
    return static_cast<Enum>(value);
  }

  // Once everything else has been taken: a buffer that is left is an error.
  Workspace finish();

  static void require(bool holds, std::string_view subject, std::string_view complaint);

 protected:
  using Shape = xla::ffi::Span<const int64_t>;

  struct Entry {
    std::string_view name;
    void* data;
    xla::ffi::DataType type;
    Shape shape;
    bool taken;
  };

  struct Entries {
    std::array<Entry, 16> entry;
    size_t count = 0;

    void add(std::string_view& names, xla::ffi::AnyBuffer buffer);
    const Entry* take(std::string_view name);
  };

  // The shape must be the call's, but with size 1 on each axis whose bit is in `reduced_axes`.
  Buffer checked(const Entry* entry, uint32_t reduced_axes, Dtypes dtypes) const;
  Buffer typed(const Entry& entry, Dtypes dtypes) const;
  [[noreturn]] void refuse_shape(const Entry& entry) const;

  Entries operands_;
  Entries results_;
  Shape shape_;

 private:
  xla::ffi::Dictionary attributes_;
  Workspace workspace_;
  Dtype real_;
};

}  // namespace jaxnorm
