// Summaries of rows, as they pass from one launch to the next, or between devices.
#pragma once

#include <stdexcept>

#include "common/buffer.h"

namespace jaxnorm {

// An operation reduces a row at most this often, each time to at most this many numbers.
inline constexpr int kMaxSummaries = 2;
inline constexpr int kMaxSummarySize = 8;

// An array with a place of kMaxSummarySize numbers for each summary.
struct SummaryArray {
  void* data = nullptr;
  int place_bytes = 0;

  static SummaryArray of(const Buffer& buffer) {
    return {buffer.data, kMaxSummarySize * size_of(buffer.dtype)};
  }
  static SummaryArray in(Workspace& workspace, int64_t count, Dtype arithmetic) {
    return of({workspace.take(count * kMaxSummarySize * size_of(arithmetic)), arithmetic});
  }

  JAXNORM_INLINE explicit operator bool() const { return data != nullptr; }

  template <typename Summary>
  JAXNORM_INLINE Summary& at(int64_t index) const {
    return *reinterpret_cast<Summary*>(static_cast<char*>(data) + index * place_bytes);
  }

  // With zeros in the rest of the place, which is then defined, and costs a GPU no partial sector.
  template <typename Real, typename Summary>
  JAXNORM_INLINE void store(int64_t index, const Summary& summary) const {
    static_assert(sizeof(Summary) <= kMaxSummarySize * sizeof(Real));
    struct Place {
      Real numbers[kMaxSummarySize];
    } place{};
    struct alignas(16) Vectors : Place {};
    memcpy(&place, &summary, sizeof summary);
    if (reinterpret_cast<uintptr_t>(data) % alignof(Vectors) == 0) {
      at<Vectors>(index) = {place};
    } else {
      at<Place>(index) = place;
    }
  }
};

// Rows that continue on other devices. A first call only stores this device's summary 0, and the
// caller merges it with the others'. The next call is given that, and so on. The last has them all,
// and gives the results. But a total is written by the call that summarises it.
// jaxnorm/_ops/summaries.py knows the summaries' fields, so their order is part of the FFI targets.
struct RowSplit {
  SummaryArray merged[kMaxSummaries];
  SummaryArray wanted;  // The first that is not merged.

  JAXNORM_INLINE explicit operator bool() const { return merged[0] || wanted; }
  JAXNORM_INLINE int known() const { return bool{merged[0]} + bool{merged[1]}; }

  // For an operation that reduces a row this often.
  void check(int summaries) const {
    if (*this && (wanted ? known() >= summaries : known() != summaries))
      throw std::invalid_argument("the summaries are not those that this call needs");
  }
};

}  // namespace jaxnorm
