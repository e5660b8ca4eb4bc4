// Memory that XLA lends to a call. Element types are run-time values: kernels are compiled once for
// each arithmetic type and convert as they read and write.
#pragma once

#include <stdexcept>

#include "common/portable.h"

namespace jaxnorm {

enum class Dtype : int32_t {
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kFloat8E4m3,
  kFloat8E5m2,  // Quantised results.
  kBool,
  kInt32,
  kUint32,  // Masks, labels and keys.
};

// For the four float types and the quantised ones.
JAXNORM_INLINE constexpr int size_of(Dtype dtype) {
  return dtype > Dtype::kFloat64    ? 1
         : dtype == Dtype::kFloat64 ? 8
         : dtype == Dtype::kFloat32 ? 4
                                    : 2;
}

// The type in which values of `dtype` are computed.
JAXNORM_INLINE constexpr Dtype arithmetic_type(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
}

// An array. It is false when the operand is absent or the result is not wanted.
struct Buffer {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int32_t pitch = 1;  // Its rows start this many widths apart: 2 for a half of a packed array.

  JAXNORM_INLINE explicit operator bool() const { return data != nullptr; }

  // Where it has the element of this column that a dense array has at `offset`.
  JAXNORM_INLINE int64_t pitched(int64_t offset, int64_t column) const {
    return (offset - column) * pitch + column;
  }

  // Whether it can be moved in 16-byte vectors. XLA's own buffers can.
  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

  template <typename T>
  JAXNORM_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

// Scratch memory, handed out front to back. Python sizes it from shapes alone, and plans fit in.
class Workspace {
 public:
  Workspace() = default;
  Workspace(void* data, int64_t bytes) : data_(static_cast<char*>(data)), bytes_(bytes) {}

  int64_t bytes() const { return bytes_; }

  void* take(int64_t bytes) {
    if (bytes > bytes_) throw std::invalid_argument("the workspace is too small");
    bytes_ -= bytes;
    data_ += bytes;
    return data_ - bytes;
  }

 private:
  char* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace jaxnorm
