// The row engine, on the device: all that an operation's code sees.
//
// A team of threads owns fixed columns and walks over rows. Parameters and column sums therefore
// stay in registers, and the next rows arrive while the current one is worked on. An operation is
//
//   auto scale = walk.columns(parameter);
//   while (walk.next_row()) {
//     auto x = walk.read(stream);
//     if (!walk.summarize(summary, [&] { return walk.pool(/* this tile's summary */); })) continue;
//     walk.write(result, values);
//   }
//   walk.store_sum(index, sums);
//
// and is the same code whether a row is held by a few lanes, a block, a cluster or many blocks.
#pragma once

#include "cuda/engine/outbox.cuh"
#include "cuda/engine/prefetch.cuh"
#include "cuda/engine/walk.cuh"

namespace jaxnorm::gpu {

// kTiled: a row may have several tiles.
enum class WalkForm { kNarrow, kOneTile, kTiled };

template <typename Op, WalkForm kForm, int kPacks>
class RowWalk {
  static constexpr bool kNarrow = kForm == WalkForm::kNarrow, kTiled = kForm == WalkForm::kTiled;
  using Types = typename Op::Types;
  using Columns = Tile<typename Types::Real, kPacks, kNarrow ? kMinTeam : kRunLanes>;

 public:
  using Real = typename Types::Real;
  using Held = Values<Real, kPacks>;
  static constexpr bool kHasTiles = kTiled, kIsDirect = false, kIsSolo = false;
  static constexpr int kPackStride = Columns::kPackStride;

  JAXNORM_DEVICE RowWalk(const WalkPlan& plan, WalkStorage<Real>& storage, uint4* shared)
      : plan_(plan),
        storage_(storage),
        shared_(shared),
        team_(kNarrow ? kMinTeam : plan.tiling.team, storage.team),
        mail_(storage.mail),
        queue_(plan.streams, shared),
        group_(group_of(team_index())),
        row_(first_row_of(team_index(), group_)),
        tile_(plan.tiling.tile_width(), plan.layout.width, tile_index(), rank(), lead(),
              plan.streams.vectorized, kMasksOverhang<Op> ? read_end() : plan.layout.width),
        outbox_(shared + plan.tiling.outbox_offset / sizeof(uint4), tile_, plan.layout.width),
        offset_(row_ * plan.layout.width + tile_.first_column()),
        rows_left_(has_group() ? plan.short_walk + (walker() < plan.long_walks) : 0) {
#pragma unroll 1
    for (int ahead = 0; ahead < plan.tiling.stages - 1; ++ahead) {
      queue_.push(tile_, offset_ + ahead * plan.element_step, ahead < rows_left_);
    }
    tile_.set_leads_bursts(threadIdx.x == 0 && plan.bursts.count > 0 && aim_bursts());
    if (join() == Join::kCluster) mail_.open();
    advance(-1);
  }

  // A parameter's values for this thread's columns, or zeros if there is none.
  JAXNORM_DEVICE Held columns(const Parameter& parameter) const {
    return parameter ? tile_.load(parameter, offset_in(parameter)) : Held{};
  }

  // The same plus `offset`, or ones.
  JAXNORM_DEVICE Held factors(const Parameter& parameter, Real offset = 0) const {
    return parameter ? tile_.load(parameter, offset_in(parameter)).plus(offset) : Held::filled(1);
  }

  // A parameter that is constant along the row.
  template <typename T>
  JAXNORM_DEVICE T number(const Parameter& parameter) const {
    return parameter.as<T>()[offset_in(parameter)];
  }

  // A bit for each element that is inside the row, is read, and is true in `where` if that is
  // given.
  JAXNORM_DEVICE uint32_t kept(const Parameter& where) const {
    const uint32_t bits = where ? tile_.load_bits(where, offset_in(where)) : inside();
    return plan_.last_read ? bits & tile_.bits_below(read_end()) : bits;
  }

  // Calls `body(i)` if element i is in this column.
  template <typename Body>
  JAXNORM_DEVICE void at_column(int64_t column, Body body) const {
    const uint64_t distance = column - first_column();
    if (distance > Columns::distance(Held::kSize - 1) || distance % kPackStride >= kPackSize)
      return;
    unrolled<Held::kSize>([&](int i) {
      if (static_cast<int>(distance) == Columns::distance(i)) body(i);
    });
  }

  // Where the thread works: its steps along the walked axis start at `first_step()`.
  JAXNORM_DEVICE const RowLayout& layout() const { return plan_.layout; }
  JAXNORM_DEVICE uint32_t group() const {
    return lesser<uint32_t>(group_, plan_.layout.groups - 1);
  }
  JAXNORM_DEVICE uint32_t first_step() const { return walker(); }
  JAXNORM_DEVICE uint32_t step_increment() const { return plan_.walkers; }
  JAXNORM_DEVICE int64_t first_column() const { return tile_.first_column(); }

  // The teams of a warp loop together, so one that has run out of rows goes on with zeros.
  JAXNORM_DEVICE bool next_row() {
    advance(1);
    tile_.refresh();
    if (!any_lane(has_row())) return false;
    queue_.push(tile_, offset_ + plan_.lookahead, rows_left_ >= plan_.tiling.stages);
    if (__builtin_expect(tile_.leads_bursts(), false)) burst();
    queue_.template wait_for_oldest<!kMasksOverhang<Op>>(tile_, plan_.tiling.stages);
    return true;
  }

  JAXNORM_DEVICE bool has_row() const { return rows_left_ > 0; }
  JAXNORM_DEVICE bool has_next_row() const { return rows_left_ > 1; }
  JAXNORM_DEVICE int64_t row() const { return row_; }
  JAXNORM_DEVICE int64_t next_row_index() const { return row_ + plan_.row_step; }
  JAXNORM_DEVICE Team<Real>& team() { return team_; }
  // The thread's number among all that work on its row, as far as the first tile goes.
  JAXNORM_DEVICE int rank_in_row() const { return tile_index() == 0 ? rank() : kMaxBlockThreads; }

  // The current row of an input, which can be read again. Outside the row it has zeros, unless the
  // operation masks the overhang itself.
  JAXNORM_DEVICE Held read(int stream) const { return queue_.read_oldest(stream); }

  JAXNORM_DEVICE void fill_overhang(Held& values, Real filler) const {
    tile_.fill_overhang(values, filler);
  }

  // Bit i says whether element i is inside the row.
  JAXNORM_DEVICE uint32_t inside() const { return tile_.valid(); }

  // `value`, or 0 if element i is in a dead pack. It costs one instruction for each pack.
  JAXNORM_DEVICE Real if_live(int i, Real value) const {
    return tile_.is_live(i / kPackSize) ? value : 0;
  }

  // Merges the team's `terms` with those of the other tiles that a cluster holds, if there are any.
  // One of the team's own reductions must come before each call.
  template <typename Terms>
  JAXNORM_DEVICE Terms pool(Terms terms) {
    if (join() != Join::kCluster) return terms;
    return mail_.merge_all(terms, tile_index(), plan_.tiling.tiles);
  }

  // How many of the row's columns are pooled.
  JAXNORM_DEVICE Count<Real> pool_count() const {
    return Count<Real>(join() == Join::kCluster ? int(plan_.layout.width) : tile_.size());
  }

  // Merges `of_pool()` over the whole row. False means that the row is to be left for now: a later
  // launch comes back to it with the summary. kIndex numbers an operation's summaries.
  template <int kIndex = 0, typename Summary, typename OfPool>
  JAXNORM_DEVICE bool summarize(Summary& summary, OfPool of_pool) {
    static_assert(kIndex < kMaxSummaries && sizeof(Summary) <= kMaxSummarySize * sizeof(Real));
    if (join() == Join::kWorkspace && kIndex < plan_.known_summaries) {
      summary = plan_.summaries.template merged<Summary>(row_, kIndex);
      return true;
    }
    summary = of_pool();
    if (join() != Join::kWorkspace) return true;
    if (threadIdx.x == 0) plan_.summaries.template of_tile<Summary>(row_, tile_index()) = summary;
    return false;
  }

  // The whole warp calls it.
  JAXNORM_DEVICE void write(const Buffer& result, const Held& values) const {
    Types::with(result.dtype, [&]<typename T>(T) {
      T* const target = result.as<T>() + offset_;
      if constexpr (kNarrow) {
        if (__builtin_expect(plan_.has_runs && !any_lane(!has_row()), true))
          return outbox_.store(tile_, target, values);
      }
      tile_.store_if(has_row(), target, values);
    });
  }

  // A result of one byte for each element, four to a word.
  JAXNORM_DEVICE void write_bytes(const Buffer& result, const uint32_t (&words)[2 * kPacks]) const {
    if (has_row()) tile_.store_bytes(result.as<uint8_t>() + offset_, words);
  }

  // Adds up the sharers' `sums` and stores them as one part. The whole block calls it, at the end.
  JAXNORM_DEVICE void store_sum(int index, const Held& sums) const {
    Real* parts = static_cast<Real*>(plan_.partial_sums[index]);
    if (!parts) return;
    const int64_t width = plan_.layout.width;
    Real* part = parts + team_index() / plan_.sharers * width;
    if (plan_.sharers == 1) {
      if ((reinterpret_cast<uintptr_t>(parts) / sizeof(Real) | width) % kPackSize == 0) {
        return tile_.store_if(has_group(), part + tile_.first_column(), sums);
      }
      if (!has_group()) return;
      return tile_.for_columns([&](int i, int column) { part[tile_.begin() + column] = sums[i]; });
    }

    // Teams share a part only if they are small, and a row is then one tile.
    const auto cell = [&](int team, int column) -> Real& {
      const int at = team * plan_.tiling.tile_width() + column;
      return reinterpret_cast<Real*>(shared_)[at ^ (at / 32 % kPackSize)];  // Spreads the banks.
    };
    wait_for_copies<0>();
    sync_block();
    tile_.for_columns([&](int i, int column) { cell(team_in_block(), column) = sums[i]; });
    sync_block();
    if (!has_group()) return;
    const int first_team = team_in_block() & -plan_.sharers;
    const int threads = plan_.sharers * plan_.tiling.team;
    for (int column = threadIdx.x - first_team * plan_.tiling.team; column < width;
         column += threads) {
      Real sum = 0;
#pragma unroll 2
      for (int team = first_team; team < first_team + plan_.sharers; team += 2) {
        sum += cell(team, column) + cell(team + 1, column);
      }
      part[column] = sum;
    }
  }

 private:
  JAXNORM_DEVICE Join join() const { return kTiled ? plan_.tiling.join : Join::kNone; }
  JAXNORM_DEVICE int team_in_block() const { return threadIdx.x >> plan_.team_shift; }
  JAXNORM_DEVICE int rank() const { return threadIdx.x & ((1 << plan_.team_shift) - 1); }
  JAXNORM_DEVICE int tile_index() const { return kTiled ? blockIdx.x % plan_.tiling.tiles : 0; }
  JAXNORM_DEVICE uint32_t team_index() const {
    const uint32_t block = kTiled ? blockIdx.x / plan_.tiling.tiles : blockIdx.x;
    return block * (((blockDim.x - 1) >> plan_.team_shift) + 1) + team_in_block();
  }
  JAXNORM_DEVICE uint32_t group_of(uint32_t team) const {
    return plan_.layout.group_axes ? team / plan_.walkers : team >= plan_.walkers;
  }
  JAXNORM_DEVICE int64_t first_row_of(uint32_t team, uint32_t group) const {
    return plan_.layout.offset(group, plan_.layout.first_row) +
           (team - group * plan_.walkers) * plan_.layout.step_stride;
  }
  JAXNORM_DEVICE uint32_t walker() const { return team_index() - group_ * plan_.walkers; }
  JAXNORM_DEVICE bool has_group() const { return group_ < plan_.layout.groups; }
  JAXNORM_DEVICE int64_t offset_in(const Parameter& parameter) const {
    return plan_.layout.offset(group(), parameter.strides);
  }
  JAXNORM_DEVICE int lead() const {
    return plan_.streams.vectorized ? row_ * plan_.layout.width & (plan_.tiling.alignment - 1) : 0;
  }
  JAXNORM_DEVICE int64_t read_end() const {
    return plan_.last_read ? number<int32_t>(plan_.last_read) + int64_t{1} : plan_.layout.width;
  }

  // False if there is nothing to ask for.
  JAXNORM_DEVICE bool aim_bursts() const {
    if (plan_.bursts.teams_ahead == 0) {
      storage_.burst_lead = plan_.lookahead + plan_.element_step;
      return true;
    }
    const uint32_t team = team_index() + plan_.bursts.teams_ahead, group = group_of(team);
    storage_.burst_lead = (first_row_of(team, group) - row_) * plan_.layout.width & -kPackSize;
    return group < plan_.layout.groups;
  }

  // A rolled loop: unrolled, it would become predicated instructions that every warp issues.
  JAXNORM_DEVICE void burst() const {
    const Bursts& bursts = plan_.bursts;
    const uint64_t offset = offset_ + storage_.burst_lead;
    // A block's own last steps would ask for rows beyond its walk.
    const int spared_steps = bursts.teams_ahead ? 0 : plan_.tiling.stages;
    if (rows_left_ <= spared_steps || offset > bursts.last_offset) return;
#pragma unroll 1
    for (int i = 0; i < bursts.count; ++i) {
      const Bursts::Stream& stream = bursts.of[i];
      prefetch_run(stream.start + offset * stream.element_bytes, stream.bytes);
    }
  }

  JAXNORM_DEVICE void advance(int rows) {
    row_ += rows * plan_.row_step;
    offset_ += rows * plan_.element_step;
    rows_left_ -= rows;
  }

  const WalkPlan& plan_;
  WalkStorage<Real>& storage_;
  uint4* shared_;
  Team<Real> team_;
  ClusterMail mail_;
  Prefetch<Types, Columns, Op::kStreams> queue_;
  uint32_t group_;
  int64_t row_;
  Columns tile_;
  std::conditional_t<kNarrow, Outbox<Columns>, Unused> outbox_;
  int64_t offset_;  // Of the thread's first column in the current row.
  int rows_left_;   // The current one included.
};

}  // namespace jaxnorm::gpu
