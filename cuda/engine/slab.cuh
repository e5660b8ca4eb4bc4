// The column engine, on the device: all that an operation's code sees.
//
// Every thread holds a few *columns*, and walks down the rows with them. The first few warps are
// also in the teams of the *channels*, whose numbers they work out. An operation is
//
//   if (!slab.summarize(problem, summary, [&] {
//     slab.for_rows([&](auto row) { /* adds to terms */ });
//     return /* the channel's summary, from */ slab.pool(terms);
//   })) return;
//   auto numbers = slab.spread([&] { return /* the channel's numbers */; });
//   slab.finish_rows([&](auto row) { row.write(result, values); });
//
// and is the same code whether a group is held by a block, by a cluster, or not at all. A block
// that holds its slabs takes several in turn, so that one arrives while the last is being written.
#pragma once

#include <array>

#include "cuda/core/cluster.cuh"
#include "cuda/core/team.cuh"
#include "cuda/engine/slab_rows.cuh"

namespace jaxnorm::gpu {

template <typename Op>
class Slab {
  using Rows = SlabRows<typename Op::Types, Op::kVector, Op::kStreams>;

 public:
  using Real = typename Op::Real;
  using Held = typename Rows::Held;
  static constexpr int kVector = Op::kVector;

  JAXNORM_DEVICE Slab(const SlabLaunch& launch, char* shared)
      : launch_(launch),
        plan_(launch.plan),
        shared_(shared),
        place_(launch),
        rows_(launch, place_, shared, sums_rows()) {}

  // Goes on to the block's next slab, if it has one.
  JAXNORM_DEVICE bool next() {
    const SlabPlace::Step step = place_.step(launch_);
    if (step.exists) {
      place_.take(step, plan_);
      rows_.move(step.distance);
    } else if (plan_.join == Join::kCluster) {
      meet_cluster();  // No block may leave while another reads what it posted.
    }
    return step.exists;
  }

  JAXNORM_DEVICE bool is_resident() const { return plan_.resident; }
  // False for the launch that follows a merge.
  JAXNORM_DEVICE bool measures() const { return !launch_.has_summaries; }
  // Whether this launch sees whole groups.
  JAXNORM_DEVICE bool has_groups() const { return plan_.join != Join::kWorkspace; }
  JAXNORM_DEVICE int64_t outer() const { return place_.outer; }

  // True for whole warps. A team beyond the last channel repeats that one's work, and stores
  // nothing.
  JAXNORM_DEVICE bool has_channel() const {
    return threadIdx.x / kWarpSize * kWarpSize < place_.channels * plan_.channel_team;
  }
  JAXNORM_DEVICE uint32_t channel() const { return place_.first_channel + own(); }
  JAXNORM_DEVICE uint32_t group() const { return channel() / launch_.by_members; }
  JAXNORM_DEVICE bool leads_group() const {
    return leads_channel() && place_.part == 0 && channel() % launch_.by_members == 0;
  }

  // How many values each channel has in this part.
  JAXNORM_DEVICE int64_t count() const {
    return int64_t{place_.rows} * plan_.run -
           (place_.has_last_row(plan_) ? plan_.run - launch_.last_run : 0);
  }

  // Where one of those values lies. `pick(n)` chooses a number below n.
  template <typename Pick>
  JAXNORM_DEVICE int64_t sample_offset(Pick pick) const {
    return place_.offset + own() * launch_.layout.after + pick(place_.rows) * launch_.row_stride +
           pick(launch_.last_run);
  }

  template <typename Body>
  JAXNORM_DEVICE void for_rows(Body body) {
    rows_.for_each(body);
  }

  // The last pass over a slab. Each row that it has done with makes room for the next slab's.
  template <typename Body>
  JAXNORM_DEVICE void finish_rows(Body body) {
    const SlabPlace::Step step = place_.step(launch_);
    rows_.for_each([&, refills = step.exists && rows_.is_live()](auto row) {
      body(row);
      if constexpr (kVector > 1) row.refill_if(refills, step.distance);
    });
  }

  // Points two lists of a number for each row at copies in shared memory, if the slab is resident.
  // The job must have `has_row_numbers`. A list may be null.
  JAXNORM_DEVICE void bring_near(const Real* (&lists)[2]) const {
    if (!plan_.resident) return;
    Real* const near = area<Real>(plan_.row_numbers_offset);
    __syncthreads();
#pragma unroll 1
    for (int row = threadIdx.x; row < place_.rows; row += plan_.threads) {
      Real numbers[2];
      unrolled<2>([&](int k) { numbers[k] = lists[k] ? lists[k][place_.first_row + row] : 0; });
      unrolled<2>([&](int k) { near[k * plan_.part_rows + row] = numbers[k]; });
    }
    unrolled<2>([&](int k) { lists[k] = near + k * plan_.part_rows - place_.first_row; });
  }

  // Takes `numbers()`, an array, from each channel's team to the threads that hold its columns.
  template <typename Numbers>
  JAXNORM_DEVICE auto spread(Numbers numbers) const {
    constexpr int kCount = std::tuple_size_v<decltype(numbers())>;
    static_assert(kCount <= kMaxChannelNumbers);
    struct alignas(lesser<int>(sizeof(Held), 16)) Aligned : Held {};
    Real* const lists = area<Real>(plan_.scratch_offset);
    decltype(numbers()) own_numbers;
    if (has_channel()) own_numbers = numbers();
    __syncthreads();
    if (leads_channel()) {
      const int places = plan_.planar ? kVector : plan_.run;
#pragma unroll 1
      for (int place = own() * places; place < (own() + 1) * places; ++place) {
        unrolled<kCount>([&](int k) { lists[k * plan_.number_pitch + place] = own_numbers[k]; });
      }
    }
    __syncthreads();
    PerColumn<Held, kCount> spread;
    unrolled<kCount>([&](int k) {
      spread[k] =
          *reinterpret_cast<const Aligned*>(lists + k * plan_.number_pitch + rows_.number_index());
    });
    return spread;
  }

  // The other way: merges the terms of all of a channel's columns, for its team.
  template <typename Terms>
  JAXNORM_DEVICE Terms pool(PerColumn<Terms, kVector> terms) const {
    static_assert(sizeof(Terms) <= 2 * sizeof(Real));
    struct alignas(sizeof(Terms)) Aligned : Terms {};
    Aligned* const lists = area<Aligned>(plan_.scratch_offset);
    __syncthreads();
    if (plan_.planar) {
      unrolled<kVector - 1>([&](int e) { terms[0] = merge(terms[0], terms[e + 1]); });
      lists[threadIdx.x] = {terms[0]};
    } else {
      unrolled<kVector>([&](int e) { lists[e * plan_.term_pitch + threadIdx.x] = {terms[e]}; });
    }
    __syncthreads();
    if (!has_channel()) return {};
    const int in_row = launch_.terms_in_row;
    const auto list_of = [&](uint32_t column) {
      return lists +
             (plan_.planar ? column : column % kVector * plan_.term_pitch + column / kVector);
    };
    if (in_row == 1)
      return merge_in_team<Terms>(
          plan_.row_lanes, [&, list = list_of(own())](int row) { return list[row * plan_.lanes]; });
    return merge_in_team<Terms>(in_row * plan_.row_lanes, [&](uint32_t index) {
      return list_of(own() * in_row +
                     index %
                         launch_.by_terms_in_row)[index / launch_.by_terms_in_row * plan_.lanes];
    });
  }

  // From a channel's terms in this part to those of its whole group, if this launch `has_groups`.
  // `close(terms, stores)` changes those of the whole channel.
  template <typename Terms, typename Close>
  JAXNORM_DEVICE Terms join(Terms terms, Close close) {
    static_assert(sizeof(Terms) <= 2 * sizeof(Real));
    if (plan_.join == Join::kCluster) {
      // Two sides, used in turn: a block may run one exchange ahead of its slowest peer.
      side_ = plan_.slab_channels - side_;
      Terms* const posted = area<Terms>(plan_.posted_offset) + side_ + own();
      if (leads_channel()) *posted = terms;
      meet_cluster();
      if (has_channel())
        terms = merge_in_team<Terms, 8>(plan_.parts,
                                        [&](int part) { return *in_cluster_block(posted, part); });
    }
    if (has_channel()) terms = close(terms, leads_channel() && place_.part == 0);
    if (launch_.layout.members == 1) return terms;
    Terms* const closed = area<Terms>(plan_.closed_offset);
    if (leads_channel()) closed[own()] = terms;
    __syncthreads();
    return has_channel() ? merge_members(closed + own()) : terms;
  }

  // The same through the workspace, if it has not. False means that the slab is to be left for now:
  // a later launch comes back to it.
  template <typename Problem, typename Summary>
  JAXNORM_DEVICE bool join_later(const Problem&, Summary& summary) const {
    static_assert(sizeof(Summary) <= kChannelSummarySize * sizeof(Real));
    const int64_t index = outer() * launch_.channels + channel();
    if (!launch_.has_summaries) {
      if (leads_channel()) launch_.summaries.parts_of<Summary>(index)[place_.part] = summary;
    } else if (has_channel()) {
      const Summary* merged = launch_.summaries.merged<Summary>();
      if constexpr (ClosesChannels<Problem, Summary>) {
        summary = merge_members(merged + index);
      } else {
        summary = merged[outer() * launch_.layout.groups + group()];
      }
    }
    return launch_.has_summaries;
  }

  // Sets `summary` to that of the channel's group, in whichever of the two ways the plan has.
  // `of_part()` gives the channel's own, in this part.
  template <typename Problem, typename Summary, typename OfPart>
  JAXNORM_DEVICE bool summarize(const Problem& problem, Summary& summary, OfPart of_part) {
    if (measures()) summary = of_part();
    if (!has_groups()) return join_later(problem, summary);
    summary = join(summary, [&](Summary whole, bool stores) {
      return close_channel(problem, outer(), channel(), whole, stores);
    });
    if (leads_group()) close_group(problem, outer(), group(), summary);
    return true;
  }

  JAXNORM_DEVICE bool sums_rows() const { return launch_.row_sums[0] || launch_.row_sums[1]; }

  // Gives `store(row, first, second)`, which adds up two terms along a row and stores this slab's
  // part of each sum that is wanted.
  JAXNORM_DEVICE auto row_sums() const {
    const int lanes = plan_.lanes, lane = threadIdx.x & (lanes - 1);
    const int64_t start = (outer() * plan_.slabs + place_.slab) * launch_.layout.before;
    // Even lanes take the first sum, odd lanes the second.
    Real* const sums =
        lane < 2 ? static_cast<Real*>(lane ? launch_.row_sums[1] : launch_.row_sums[0]) : nullptr;
    return [=, odd = lane % 2 != 0, is_live = rows_.is_live()](int row, Real first, Real second) {
      if (!is_live) first = second = 0;
      Real sum = (odd ? second : first) + shuffle_xor_among(odd ? first : second, 1, lanes);
#pragma unroll
      for (int distance = 2; distance < kWarpSize; distance *= 2) {
        if (distance < lanes) sum += shuffle_xor_among(sum, distance, lanes);
      }
      if (sums) store_global(sums + start + row, sum);
    };
  }

 private:
  template <typename T>
  JAXNORM_DEVICE T* area(int offset) const {
    return reinterpret_cast<T*>(shared_ + offset);
  }

  JAXNORM_DEVICE int own() const {
    return lesser<int>(threadIdx.x >> launch_.team_shift, place_.channels - 1);
  }
  JAXNORM_DEVICE bool leads_channel() const { return threadIdx.x == own() * plan_.channel_team; }

  // All of the team's lanes get the result.
  template <typename Terms, int kTogether = 4, typename Get>
  JAXNORM_DEVICE Terms merge_in_team(int count, Get get) const {
    const int team = plan_.channel_team;
    Terms total{};
    // Not left to the compiler's unrolling, which would start by dividing by `team`.
#pragma unroll 1
    for (int first = threadIdx.x & (team - 1); first < count; first += kTogether * team) {
      Terms terms[kTogether] = {};
      unrolled<kTogether>([&](int k) {
        if (first + k * team < count) terms[k] = get(first + k * team);
      });
      unrolled<kTogether>([&](int k) { total = merge(total, terms[k]); });
    }
    return merge_lanes(total, team);
  }

  // `of_channel` points into a list, at this team's channel.
  template <typename Terms>
  JAXNORM_DEVICE Terms merge_members(const Terms* of_channel) const {
    const Terms* first = of_channel - channel() % launch_.by_members;
    return merge_in_team<Terms>(launch_.layout.members, [&](int member) { return first[member]; });
  }

  const SlabLaunch& launch_;
  const SlabPlan& plan_;
  char* const shared_;
  SlabPlace place_;
  Rows rows_;
  int side_ = 0;
};

}  // namespace jaxnorm::gpu
