// Arrays with one number for each row, such as statistics.
//
// Each of four neighbouring lanes loads or stores another array, so that one instruction serves all
// four. A thread that has a row to itself does all four.
#pragma once

#include "common/buffer.h"
#include "cuda/core/limits.h"
#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {

template <typename T, int kCount>
struct Several {
  T item[kCount];

  JAXNORM_DEVICE T operator[](int index) const { return item[index]; }

  JAXNORM_DEVICE T of_this_lane() const {
    static_assert(kCount <= 4 && kMinTeam == 4);
    // Selects between values: indexing would put the items in local memory.
    const T a = item[0], b = item[1 % kCount], c = item[2 % kCount], d = item[3 % kCount];
    const T low = threadIdx.x & 1 ? b : a, high = threadIdx.x & 1 ? d : c;
    return threadIdx.x & 2 ? high : low;
  }
};

// Reads one row ahead, which hides the load. An absent array gives zeros.
template <typename Rows, typename Real, int kCount>
class RowReader {
 public:
  // Before the first row.
  JAXNORM_DEVICE RowReader(const Rows& rows, Several<const void*, kCount> arrays)
      : array_(pin(static_cast<const Real*>(arrays.of_this_lane()))) {
    read_ahead(rows);
  }

  // Once for each row, by every lane.
  JAXNORM_DEVICE Several<Real, kCount> read(const Rows& rows) {
    // Shuffling first also keeps the compiler from waiting for the next row's load here.
    Several<Real, kCount> numbers;
    unrolled<kCount>([&](int i) { numbers.item[i] = shuffle_in_run(ahead_, i, kMinTeam); });
    read_ahead(rows);
    return numbers;
  }

 private:
  JAXNORM_DEVICE void read_ahead(const Rows& rows) {
    ahead_ = array_ && rows.has_next_row() ? load_global(array_ + rows.next_row_index()) : 0;
  }

  const Real* array_;
  Real ahead_;
};

template <typename Rows, typename Real, int kCount>
  requires Rows::kIsThreadPerRow
class RowReader<Rows, Real, kCount> {
 public:
  JAXNORM_DEVICE RowReader(const Rows& rows, Several<const void*, kCount> arrays)
      : arrays_(arrays) {
    read(rows);
  }

  JAXNORM_DEVICE Several<Real, kCount> read(const Rows& rows) {
    const Several<Real, kCount> numbers = ahead_;
    unrolled<kCount>([&](int i) {
      const auto* array = static_cast<const Real*>(arrays_[i]);
      ahead_.item[i] =
          array && rows.has_next_row() ? load_global(array + rows.next_row_index()) : 0;
    });
    return numbers;
  }

 private:
  Several<const void*, kCount> arrays_;
  Several<Real, kCount> ahead_{};
};

// Absent arrays are skipped.
template <typename Rows, typename Real, int kCount>
class RowWriter {
 public:
  JAXNORM_DEVICE RowWriter(const Rows& rows, Several<void*, kCount> arrays)
      : array_(pin(rows.rank_in_row() < kCount ? static_cast<Real*>(arrays.of_this_lane())
                                               : nullptr)) {}

  JAXNORM_DEVICE void write(const Rows& rows, Several<Real, kCount> numbers) const {
    if (array_ && rows.has_row()) store_global(array_ + rows.row(), numbers.of_this_lane());
  }

 private:
  Real* array_;
};

template <typename Rows, typename Real, int kCount>
  requires Rows::kIsThreadPerRow
class RowWriter<Rows, Real, kCount> {
 public:
  JAXNORM_DEVICE RowWriter(const Rows&, Several<void*, kCount> arrays) : arrays_(arrays) {}

  JAXNORM_DEVICE void write(const Rows& rows, Several<Real, kCount> numbers) const {
    unrolled<kCount>([&](int i) {
      auto* array = static_cast<Real*>(arrays_[i]);
      if (array && rows.has_row()) store_global(array + rows.row(), numbers[i]);
    });
  }

 private:
  Several<void*, kCount> arrays_;
};

}  // namespace jaxnorm::gpu
