#include "cpu/engine/sum_parts.h"

#include <algorithm>

#include "cpu/engine/sizes.h"

namespace jaxnorm::cpu {
namespace {

// In float64, so that the number of parts costs no accuracy.
template <typename Real>
void add_parts(const PartialSums& sums, const Threads& threads) {
  constexpr int64_t kColumns = 256;
  const int64_t runs_in_row = ceil_div(sums.width, kColumns);
  const int64_t runs = sums.count * sums.groups * runs_in_row;
  const int64_t task_runs = ceil_div(kTaskElements, sums.parts * std::min(kColumns, sums.width));
  threads.for_each(ceil_div(runs, task_runs), [&](int64_t task) {
    for (int64_t run = task * task_runs; run < std::min((task + 1) * task_runs, runs); ++run) {
      const int64_t row = run / runs_in_row, index = row / sums.groups, group = row % sums.groups;
      const int64_t first = run % runs_in_row * kColumns;
      const int64_t columns = std::min(kColumns, sums.width - first);
      const Real* part =
          static_cast<const Real*>(sums.partial[index]) + group * sums.parts * sums.width + first;
      double total[kColumns] = {};
      for (int64_t p = 0; p < sums.parts; ++p, part += sums.width) {
        for (int64_t column = 0; column < columns; ++column) total[column] += part[column];
      }
      std::copy_n(total, columns,
                  static_cast<Real*>(sums.total[index]) + group * sums.width + first);
    }
  });
}

}  // namespace

void sum_parts(const PartialSums& sums, const Threads& threads) {
  if (sums.count == 0) return;
  sums.dtype == Dtype::kFloat64 ? add_parts<double>(sums, threads)
                                : add_parts<float>(sums, threads);
}

}  // namespace jaxnorm::cpu
