// Arrays with one number for each row, such as statistics.
//
// Each of four neighbouring lanes looks after one array, so that one instruction serves them all.
// A thread that has a row to itself looks after all of them.
#pragma once

#include "common/buffer.h"
#include "cuda/core/vendor.cuh"
#include "cuda/tuning/limits.h"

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
template <typename Walk, typename Real, int kCount>
class RowReader {
 public:
  // Before the walk's first row.
  JAXNORM_DEVICE RowReader(const Walk& walk, Several<const void*, kCount> arrays)
      : array_(pin(static_cast<const Real*>(arrays.of_this_lane()))) {
    read_ahead(walk);
  }

  // Once for each row, by every lane.
  JAXNORM_DEVICE Several<Real, kCount> read(const Walk& walk) {
    // The shuffle also makes the next load wait for this one's use, and not the other way round.
    Several<Real, kCount> numbers;
    unrolled<kCount>([&](int i) { numbers.item[i] = shuffle_in_run(ahead_, i, kMinTeam); });
    read_ahead(walk);
    return numbers;
  }

 private:
  JAXNORM_DEVICE void read_ahead(const Walk& walk) {
    ahead_ = array_ && walk.has_next_row() ? load_global(array_ + walk.next_row_index()) : 0;
  }

  const Real* array_;
  Real ahead_;
};

template <typename Walk, typename Real, int kCount>
  requires Walk::kIsSolo
class RowReader<Walk, Real, kCount> {
 public:
  JAXNORM_DEVICE RowReader(const Walk& walk, Several<const void*, kCount> arrays)
      : arrays_(arrays) {
    read(walk);
  }

  JAXNORM_DEVICE Several<Real, kCount> read(const Walk& walk) {
    const Several<Real, kCount> numbers = ahead_;
    unrolled<kCount>([&](int i) {
      const auto* array = static_cast<const Real*>(arrays_[i]);
      ahead_.item[i] =
          array && walk.has_next_row() ? load_global(array + walk.next_row_index()) : 0;
    });
    return numbers;
  }

 private:
  Several<const void*, kCount> arrays_;
  Several<Real, kCount> ahead_{};
};

// Absent arrays are skipped.
template <typename Walk, typename Real, int kCount>
class RowWriter {
 public:
  JAXNORM_DEVICE RowWriter(const Walk& walk, Several<void*, kCount> arrays)
      : array_(pin(walk.rank_in_row() < kCount ? static_cast<Real*>(arrays.of_this_lane())
                                               : nullptr)) {}

  JAXNORM_DEVICE void write(const Walk& walk, Several<Real, kCount> numbers) const {
    if (array_ && walk.has_row()) store_global(array_ + walk.row(), numbers.of_this_lane());
  }

 private:
  Real* array_;
};

template <typename Walk, typename Real, int kCount>
  requires Walk::kIsSolo
class RowWriter<Walk, Real, kCount> {
 public:
  JAXNORM_DEVICE RowWriter(const Walk&, Several<void*, kCount> arrays) : arrays_(arrays) {}

  JAXNORM_DEVICE void write(const Walk& walk, Several<Real, kCount> numbers) const {
    unrolled<kCount>([&](int i) {
      auto* array = static_cast<Real*>(arrays_[i]);
      if (array && walk.has_row()) store_global(array + walk.row(), numbers[i]);
    });
  }

 private:
  Several<void*, kCount> arrays_;
};

}  // namespace jaxnorm::gpu
