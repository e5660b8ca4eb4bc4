// The row engine, inside a task: all that an operation's code sees.
//
// An operation is
//
//   Columns<Real> scale(walk, parameter);
//   Input<Real> x(buffer);
//   while (walk.next_row()) {
//     if (!walk.reduce(summary, [&](Tile tile) { return /* this tile's summary */; })) continue;
//     walk.for_tiles([&](Tile tile) { walk.write(result, tile, [&](auto at) { return ...; }); });
//   }
//
// and is the same code whether a task has whole rows or some tiles of them.
#pragma once

#include "cpu/engine/row_job.h"
#include "cpu/engine/tile.h"

namespace jaxnorm::cpu::JAXNORM_ISA {

// kPeels (tile.h) is for operations whose long rows are often of odd width, as vocabularies are.
template <typename Real, int kInputs, bool kPeels = false>
class RowWalk {
 public:
  RowWalk(const WalkPlan& plan, const WalkTask& task, int64_t walk)
      : plan_(plan),
        task_(task),
        walk_(walk),
        group_(walk / plan.parts),
        ahead_(plan.ahead),
        writer_(plan.non_temporal) {
    const RowLayout& layout = plan.layout;
    const int64_t first_step = walk % plan.parts * plan.part_steps;
    step_ = first_step - 1;
    end_step_ = lesser(first_step + plan.part_steps, layout.steps);
    row_ = layout.offset(group_, layout.first_row) + (first_step - 1) * layout.step_stride;
    for (int index = 0; index < kMaxSums; ++index) {
      if (!plan.partial_sums[index]) continue;
      for_tiles(
          [&](Tile tile) { __builtin_memset(sums(index, tile), 0, tile.size * sizeof(Real)); });
    }
  }

  JAXNORM_INLINE bool next_row() {
    row_ += plan_.layout.step_stride;
    return ++step_ < end_step_;
  }

  JAXNORM_INLINE const RowLayout& layout() const { return plan_.layout; }
  JAXNORM_INLINE int64_t group() const { return group_; }
  JAXNORM_INLINE int64_t step() const { return step_; }
  JAXNORM_INLINE int64_t row() const { return row_; }
  JAXNORM_INLINE int64_t offset_in(const Parameter& parameter) const {
    return plan_.layout.offset(group_, parameter.strides);
  }

  // The task's tiles of the current row.
  template <typename Body>
  JAXNORM_INLINE void for_tiles(Body body) const {
    for (int64_t index = task_.first_tile; index < task_.end_tile; ++index) body(tile(index));
  }

  // The tile with this column, if it is among the task's.
  template <typename Body>
  JAXNORM_INLINE void at_column(int64_t column, Body body) const {
    const int64_t index = column / kTileWidth;
    if (index >= task_.first_tile && index < task_.end_tile) body(tile(index));
  }

  // Merges `of_tile(tile)` over the row. Returns false if this round only stores its tiles'
  // summaries: the caller then skips the row, and a later round gets the merged one. kIndex numbers
  // an operation's summaries.
  template <int kIndex = 0, typename Summary, typename OfTile>
  JAXNORM_INLINE bool reduce(Summary& summary, OfTile of_tile) const {
    static_assert(kIndex < kMaxSummaries && sizeof(Summary) <= kMaxSummarySize * sizeof(Real));
    const RowSplit& split = plan_.layout.split;
    if (split.merged[kIndex]) {
      summary = split.merged[kIndex].at<Summary>(row_);
      return true;
    }
    const auto stored = [&](int64_t index) -> Summary& {
      return plan_.summaries.at<Summary>((row_ * plan_.tiles + index) * kMaxSummaries + kIndex);
    };
    const bool known = plan_.shares_rows && kIndex < plan_.known_summaries;
    const bool storing = plan_.shares_rows && !known;
    // Merged pairwise, in the order of a binary counter's carries, however the row is split.
    union Runs {
      Runs() {}
      Summary of[40];
    } runs;
    int open_runs = 0;
    const int64_t end = storing ? task_.end_tile : plan_.tiles;
    for (int64_t index = storing ? task_.first_tile : 0; index < end; ++index) {
      summary = known ? stored(index) : of_tile(tile(index));
      if (storing) {
        stored(index) = summary;
        continue;
      }
      const int merges = index + 1 == end ? open_runs : __builtin_ctzll(~index);
      for (int i = 0; i < merges; ++i) summary = merge(runs.of[--open_runs], summary);
      runs.of[open_runs++] = summary;
    }
    if (split.wanted && !storing && leads_row()) split.wanted.store<Real>(row_, summary);
    return !storing && !split.wanted;
  }

  // The current row's entry in an array with one for each row, or 0 if there is no array.
  JAXNORM_INLINE Real number(const Buffer& numbers) const {
    return numbers ? numbers.as<Real>()[row_] : 0;
  }

  // Among the tasks that share a row, one stores its numbers.
  JAXNORM_INLINE bool leads_row() const { return task_.first_tile == 0; }

  // Stores one of the current row's numbers, if it is wanted.
  template <typename T>
  JAXNORM_INLINE void write_number(const Buffer& result, T value) const {
    if (result && leads_row()) result.as<T>()[row_] = value;
  }

  // Takes `value(place)` over the tile, stores it if the result is wanted, and meanwhile fetches
  // the next row's inputs.
  template <typename Value>
  JAXNORM_INLINE void write(const Buffer& result, Tile tile, Value value) {
    writer_.write(result, tile, next_row_of(tile), value);
  }

  // Where to add the tile's terms of a column sum; null if this round takes no such sum.
  JAXNORM_INLINE Real* sums(int index, Tile tile) const {
    Real* parts = static_cast<Real*>(plan_.partial_sums[index]);
    return parts ? parts + walk_ * plan_.layout.width + tile.column : nullptr;
  }

  // Room for a value in each column, if the task reduces whole rows and they fit. Otherwise null.
  Real* row_memory() const {
    const bool fits = plan_.layout.width * sizeof(Real) <= kRowMemoryBytes;
    return fits && !plan_.shares_rows && !plan_.layout.split
               ? static_cast<Real*>(thread_row_memory())
               : nullptr;
  }

  // The inputs that follow this tile. A reduction that is bound by arithmetic can prefetch them.
  JAXNORM_INLINE Lookahead<kInputs> after(Tile tile) const {
    return plan_.tiles > 1 ? Lookahead<kInputs>(plan_.inputs, tile.offset + kTileWidth)
                           : next_row_of(tile);
  }

 private:
  JAXNORM_INLINE Lookahead<kInputs> next_row_of(Tile tile) const {
    return {plan_.inputs, tile.offset + ahead_, tile.column};
  }

  JAXNORM_INLINE Tile tile(int64_t index) const {
    const int64_t column = index * kTileWidth, width = plan_.layout.width;
    return {column, row_ * width + column,
            static_cast<int>(lesser<int64_t>(kTileWidth, width - column))};
  }

  const WalkPlan& plan_;
  const WalkTask& task_;
  int64_t walk_;
  int64_t group_;
  int64_t ahead_;
  int64_t row_;
  int64_t step_;
  int64_t end_step_;
  TileWriter<Real, kPeels> writer_;
};

// `flatten` inlines an operation's lambdas into its loops.
template <auto kWalkRows, typename Problem>
__attribute__((flatten)) void run_task(const void* problem, const WalkPlan& plan,
                                       const WalkTask& task) {
  [&]<typename Walk>(void (*)(Walk&, const Problem&)) {
    for (int64_t index = task.first_walk; index < task.end_walk; ++index) {
      Walk walk(plan, task, index);
      kWalkRows(walk, *static_cast<const Problem*>(problem));
    }
  }(kWalkRows);
  fence_non_temporal();
}

// An operation is a function of a walk and the problem, for each of the two arithmetic types.
template <auto kInFloat, auto kInDouble, typename Problem>
void run_rows(const Problem& problem, const RowJob& job, Workspace workspace,
              const Threads& threads) {
  const bool wide = job.arithmetic == Dtype::kFloat64;
  run_row_job(job, wide ? run_task<kInDouble, Problem> : run_task<kInFloat, Problem>, &problem,
              workspace, threads);
}

}  // namespace jaxnorm::cpu::JAXNORM_ISA
