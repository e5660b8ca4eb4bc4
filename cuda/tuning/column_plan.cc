#include "cuda/tuning/column_plan.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "cuda/tuning/overrides.h"
#include "cuda/tuning/tuning.h"

namespace jaxnorm::gpu {
namespace {

constexpr int kMostResidentBytes = 88 << 10;  // Two such blocks still fit a multiprocessor.
// With 16-bit types, a resident plan with fewer rows than this for each thread takes fewer threads.
constexpr int kFewResidentRows = 8;
constexpr int kAppliedRows = 10, kAppliedVectors = 20;  // At most, for each thread.
constexpr int kStreamedRows = 256;                      // At most, for each thread.
constexpr int kChunkRows = 4;
constexpr int kChunkBytes = 32 << 10;  // For a block that has a multiprocessor to itself.
// A channel's team has a thread for this many terms: more where latency counts for less.
constexpr int kTeamTerms = 32, kQuickTeamTerms = 8;
constexpr int kSectorBytes = 32, kLineBytes = 128;
constexpr int kMostColumns = 512;  // Of interleaved channels.

// The fewest interleaved channels that make whole vectors.
int64_t aligned_channels(const ColumnLayout& layout, int vector) {
  return vector / std::gcd<int64_t>(layout.after, vector);
}

// Small planes, such as 7 x 7, count as interleaved: that gives them whole vectors, if `before`
// provides rows. The workspace has a part for each plane of the others.
bool is_planar(const ColumnLayout& layout) {
  return layout.after >= (layout.before == 1 ? 32 : 256);
}

// On one multiprocessor. The driver takes a kilobyte for each.
int blocks_that_fit(const SlabPlan& plan, const DeviceLimits& limits) {
  return (limits.shared_bytes_per_block + 1024) / (plan.shared_bytes + 1024);
}

SlabTuning on_card(SlabTuning tuning, const SlabWork& work, const DeviceLimits& limits) {
  const auto own = [&](Override which, int planned) {
    return chosen(which, std::nullopt, work.element_bytes, limits, planned);
  };
  tuning.threads = std::min(own(Override::slab_threads, tuning.threads), work.resident_threads);
  tuning.row_bytes = own(Override::row_bytes, tuning.row_bytes);
  tuning.block_bytes = own(Override::block_kilobytes, tuning.block_bytes >> 10) << 10;
  return tuning;
}

class Planner {
 public:
  Planner(const SlabWork& work, const DeviceLimits& limits, const SlabTuning& tuning)
      : work_(work),
        layout_(work.layout),
        limits_(limits),
        tuning_(on_card(tuning, work, limits)),
        planar_(is_planar(work.layout)),
        planes_(planar_ ? work.layout.before : 1),
        aligned_(planar_ ? 1 : aligned_channels(work.layout, work.vector)) {}

  // Whole groups, which a block or a cluster keeps in shared memory between the passes.
  std::optional<SlabPlan> resident(int most_bytes = kMostResidentBytes) const {
    const int channels = choose_channels(std::lcm(layout_.members, aligned_));
    if (channels == 0 || planes_ > 1) return std::nullopt;
    SlabPlan plan = shaped(channels);
    const auto bytes = [&] { return plan.part_rows / plan.row_lanes * row_lane_bytes(plan); };
    for (int parts = 2; parts <= limits_.cluster_blocks; parts *= 2) {
      const bool idle =
          blocks(plan) < limits_.multiprocessors && plan.part_rows > kChunkRows * plan.row_lanes;
      if (bytes() > tuning_.block_bytes || idle) split(plan, parts);
    }
    if (bytes() > overridden(Override::resident_kilobytes, most_bytes >> 10) << 10)
      return std::nullopt;
    plan.join = plan.parts > 1 ? Join::kCluster : Join::kNone;
    plan.resident = true;
    plan.kept_rows = plan.chunk_rows = plan.part_rows / plan.row_lanes;
    lay_out_memory(plan);
    return plan.shared_bytes <= limits_.shared_bytes_per_block ? std::optional(plan) : std::nullopt;
  }

  // Whole groups, with a block on each multiprocessor and none left to wait. A block keeps what
  // fits, and reads the rest again, mostly from L2.
  std::optional<SlabPlan> in_one_wave(Join join) const {
    const int channels = choose_channels(std::lcm(layout_.members, aligned_));
    if (channels == 0 || planes_ > 1) return std::nullopt;
    SlabPlan plan = shaped(channels, kQuickTeamTerms);
    // Pairs of multiprocessors can all hold a cluster. Larger ones leave some of them out.
    const int64_t most =
        join == Join::kGrid ? work_.max_parts : std::min(2, limits_.cluster_blocks);
    split(plan, std::max<int64_t>(1, std::min(limits_.multiprocessors / blocks(plan), most)));
    if (blocks(plan) > limits_.multiprocessors || 4 * blocks(plan) < 3 * limits_.multiprocessors)
      return std::nullopt;
    plan.join = plan.parts > 1 ? join : Join::kNone;
    plan.resident = true;
    plan.kept_rows = plan.part_rows / plan.row_lanes;
    plan.chunk_rows =
        overridden(Override::chunk_rows,
                   std::max<int>(1, std::min(kChunkBytes, limits_.shared_bytes_per_block / 6) /
                                        row_lane_bytes(plan)));
    lay_out_memory(plan);
    const int excess = plan.shared_bytes - limits_.shared_bytes_per_block;
    if (excess <= 0) return plan;
    const int slots = plan.kept_rows - ceil_div<int64_t>(excess, row_lane_bytes(plan));
    plan.resident = false;
    plan.kept_rows = (slots / plan.chunk_rows - 2) * plan.chunk_rows;
    lay_out_memory(plan);
    return plan.kept_rows > 0 ? std::optional(plan) : std::nullopt;
  }

  SlabPlan streamed() const {
    const bool has_room = !work_.reduces || work_.max_parts >= 1;
    const int channels = choose_channels(has_room ? aligned_ : std::lcm(layout_.members, aligned_));
    if (channels == 0) throw std::invalid_argument("the workspace is too small");
    SlabPlan plan = shaped(channels);
    // Whole waves of blocks, and as few as kStreamedRows allows: a block is slow to start.
    const int64_t at_once = limits_.multiprocessors * (work_.resident_threads / plan.threads);
    const int64_t fewest = ceil_div<int64_t>(
        plan.rows, overridden(Override::streamed_rows, kStreamedRows) * plan.row_lanes);
    const int64_t in_waves = round_up(fewest * blocks(plan), at_once) / blocks(plan);
    const int64_t most = std::max(1, plan.rows / (kChunkRows * plan.row_lanes));
    const int64_t parts = std::min(in_waves, most);
    split(plan, work_.reduces ? std::clamp<int64_t>(work_.max_parts / planes_, 1, parts) : parts);
    const bool apart = plan.parts > 1 || channels % layout_.members != 0;
    plan.join = work_.reduces && apart ? Join::kWorkspace : Join::kNone;
    for (plan.chunk_rows = overridden(Override::chunk_rows, kChunkRows); plan.chunk_rows >= 1;
         plan.chunk_rows /= 2) {
      lay_out_memory(plan);
      if (plan.shared_bytes <= std::min(limits_.shared_bytes_per_block, kMostResidentBytes))
        return plan;
    }
    throw std::runtime_error("the device has too little shared memory");
  }

  // For a pass that only applies what is known. A block asks for all its rows at once.
  SlabPlan applied() const {
    SlabPlan plan = shaped(choose_channels(aligned_));
    const int rows =
        overridden(Override::applied_rows, std::min(kAppliedRows, kAppliedVectors / work_.inputs));
    const int room = std::min(limits_.shared_bytes_per_block, kMostResidentBytes);
    plan.resident = true;
    for (int wanted = rows; wanted >= 1; wanted /= 2) {
      split(plan, ceil_div(plan.rows, wanted * plan.row_lanes));
      plan.kept_rows = plan.chunk_rows = plan.part_rows / plan.row_lanes;
      lay_out_memory(plan);
      const bool idle = blocks(plan) < 2 * limits_.multiprocessors && wanted > kChunkRows;
      if (plan.shared_bytes <= room && !idle) return plan;
    }
    throw std::runtime_error("the device has too little shared memory");
  }

  int64_t blocks(const SlabPlan& plan) const { return layout_.outer * plan.slabs * plan.parts; }

 private:
  int64_t row_bytes(int64_t channels) const {
    return channels * layout_.after * work_.element_bytes;
  }
  int64_t row_lane_bytes(const SlabPlan& plan) const {
    return plan.threads * work_.inputs * work_.slot_bytes();
  }

  int64_t most_channels() const {
    const int columns =
        std::min(kMostColumns, (work_.sums_rows ? limits_.warp_size : kSlabThreads) * work_.vector);
    return std::min<int64_t>(kSlabThreads, planar_ ? kSlabThreads : columns / layout_.after);
  }

  // A multiple of `unit` whose rows are long enough, widened while a block would have little to do.
  // 0 if a slab cannot hold one unit.
  int choose_channels(int64_t unit) const {
    const int64_t all = layout_.channels(), most = most_channels();
    if (std::min(unit, all) > most) return 0;
    const bool is_uneven = !planar_ && !work_.sums_rows && row_bytes(all) % kLineBytes != 0;
    if (tuning_.whole_rows && is_uneven && all <= most) return all;
    const auto is_too_short = [&](int64_t channels) {
      if (planar_) return false;
      if (work_.sums_rows &&
          (channels < kNarrowestRowSum || !std::has_single_bit<uint64_t>(channels)))
        return true;
      const int64_t bytes = row_bytes(channels);
      return bytes < tuning_.row_bytes || (bytes % kSectorBytes != 0 && bytes < kLineBytes);
    };
    int64_t channels = unit;
    while (channels < all && channels + unit <= most && is_too_short(channels)) channels += unit;
    // Planar slabs stay narrow enough for each channel's threads to read whole lines. Others have
    // at most a channel for each thread: more would add threads that take no rows.
    const int64_t widest =
        planar_ ? tuning_.threads / kRunLanes : std::min<int64_t>(most, tuning_.threads);
    const int64_t channel_bytes =
        layout_.per_channel() / planes_ * work_.inputs * work_.slot_bytes() / work_.vector;
    while (channels < all && 2 * channels <= widest &&
           2 * channels * channel_bytes <= tuning_.block_bytes &&
           layout_.outer * planes_ * all / channels >= 4 * limits_.multiprocessors) {
      channels *= 2;
    }
    if (channels >= all) return all;
    // Slabs of about equal width, as long as that keeps their rows on whole sectors.
    const int64_t even = round_up(ceil_div(all, ceil_div(all, channels)), unit);
    return work_.sums_rows || (!planar_ && row_bytes(even) % kSectorBytes != 0) ? channels : even;
  }

  // The lanes for each planar channel that leave the fewest threads idle.
  int planar_lanes(int channels) const {
    const int64_t vectors = layout_.after / work_.vector;
    int best = 1;
    double best_use = 0;
    for (int lanes = 1; lanes * channels <= tuning_.threads && lanes / 2 < vectors; lanes *= 2) {
      const int64_t rows = std::min<int64_t>(tuning_.threads / (lanes * channels),
                                             ceil_div<int64_t>(vectors, lanes));
      const double of_line =
          std::min(1.0, 1.0 * lanes * work_.vector * work_.element_bytes / kLineBytes);
      const double use = of_line * rows * lanes * vectors / round_up<int64_t>(vectors, lanes);
      if (use >= best_use) best = lanes, best_use = use;
    }
    return best;
  }

  SlabPlan shaped(int channels, int team_terms = kTeamTerms) const {
    SlabPlan plan{};
    plan.planar = planar_;
    plan.slab_channels = channels;
    plan.run = planar_ ? planar_lanes(channels) * work_.vector : layout_.after;
    const int64_t rows = planar_ ? ceil_div<int64_t>(layout_.after, plan.run) : layout_.before;
    if (std::max(rows * planes_, layout_.channels()) >
        std::numeric_limits<int32_t>::max() - kSlabThreads) {
      throw std::invalid_argument("x has too many channels, or too many values for each");
    }
    plan.rows = rows;
    plan.slabs = ceil_div<int64_t>(layout_.channels(), channels);
    plan.lanes = ceil_div(channels * plan.run, work_.vector);
    if (work_.sums_rows) plan.lanes = std::bit_ceil<uint32_t>(std::max(plan.lanes, 2));
    plan.row_lanes = std::clamp(tuning_.threads / plan.lanes, 1, plan.rows);
    if (!planar_ && plan.slabs == 1 && plan.row_lanes < plan.rows) {
      // A block then takes whole cache lines at once, which no other block has to read too.
      const int unit = kLineBytes / std::gcd<int64_t>(row_bytes(channels), kLineBytes);
      if (plan.row_lanes >= 3 * unit) plan.row_lanes -= plan.row_lanes % unit;
    }
    plan.threads = round_up(std::max(plan.lanes * plan.row_lanes, channels), limits_.warp_size);
    // Teams are small, so that most warps can skip the channels' work.
    const int terms = plan.row_lanes * (planar_ ? plan.run / work_.vector : plan.run);
    const int wanted = std::max(limits_.warp_size / channels, ceil_div(terms, team_terms));
    plan.channel_team =
        std::bit_floor<uint32_t>(std::min({wanted, plan.threads / channels, limits_.warp_size}));
    split(plan, 1);
    return plan;
  }

  void split(SlabPlan& plan, int64_t parts_in_plane) const {
    plan.part_rows =
        round_up<int64_t>(ceil_div<int64_t>(plan.rows, parts_in_plane), plan.row_lanes);
    plan.parts_in_plane = ceil_div<int64_t>(plan.rows, plan.part_rows);
    plan.parts = planes_ * plan.parts_in_plane;
  }

  void lay_out_memory(SlabPlan& plan) const {
    const int real = work_.real_bytes, pair_list = 2 * real * plan.slab_channels;
    plan.term_pitch = plan.threads + 2;  // Spreads the lists over the banks.
    plan.number_pitch = (planar_ ? plan.slab_channels : plan.lanes) * work_.vector;
    const int terms = work_.reduces ? 2 * (planar_ ? 1 : work_.vector) * plan.term_pitch : 0;
    plan.scratch_offset = plan.slots() * row_lane_bytes(plan);
    plan.posted_offset =
        plan.scratch_offset + real * std::max(terms, kMaxChannelNumbers * plan.number_pitch);
    plan.closed_offset = plan.posted_offset + (plan.join == Join::kCluster) * 2 * pair_list;
    plan.row_numbers_offset = plan.closed_offset + (layout_.members > 1) * pair_list;
    plan.shared_bytes = plan.row_numbers_offset +
                        (plan.resident && work_.has_row_numbers ? 2 * real * plan.part_rows : 0);
  }

  const SlabWork& work_;
  const ColumnLayout& layout_;
  const DeviceLimits& limits_;
  const SlabTuning tuning_;
  const bool planar_;
  const int64_t planes_;
  const int64_t aligned_;  // Slabs are multiples of this many channels.
};

// Small blocks overlap each other's reductions on a multiprocessor, but make larger clusters, which
// wait longer. This compares the plans of the table's sizes.
std::optional<SlabPlan> best_resident(const SlabWork& work, const DeviceLimits& limits) {
  const auto under = [&](const SlabTuning& tuning) {
    return Planner(work, limits, tuning).resident();
  };
  const auto standard = under(kTuning.resident);
  if (!standard) return under(kTuning.few_threads_resident);  // Its slabs can be narrower.
  if (standard->scratch_offset <= kTuning.small_resident.block_bytes)
    return under(kTuning.small_resident);
  const auto one_input = work.inputs == 1 ? under(kTuning.one_input_resident) : std::nullopt;
  if (one_input && one_input->parts <= kMaxClusterBlocks / 2) return one_input;
  const auto few_threads = under(kTuning.few_threads_resident);
  if (!few_threads ||
      std::bit_ceil<uint32_t>(few_threads->parts) != std::bit_ceil<uint32_t>(standard->parts))
    return standard;
  const bool more_blocks =
      few_threads->parts == standard->parts &&
      blocks_that_fit(*few_threads, limits) > blocks_that_fit(*standard, limits);
  const bool few_rows = work.element_bytes == 2 && standard->chunk_rows < kFewResidentRows;
  return more_blocks || few_rows ? few_threads : standard;
}

// A block that fills a multiprocessor has no other to hide its reduction. Over several waves, that
// still beats reading two inputs twice.
std::optional<SlabPlan> resident_alone(const SlabWork& work, const DeviceLimits& limits) {
  constexpr int kFewestWaves = 4;
  if (work.inputs == 1) return std::nullopt;
  const Planner planner(work, limits, kTuning.resident);
  const auto plan = planner.resident(limits.shared_bytes_per_block);
  const bool fills = plan && planner.blocks(*plan) >= kFewestWaves * limits.multiprocessors;
  return fills ? plan : std::nullopt;
}

// For a call of 10 to 100 µs, of which a second wave or a second launch would be a large share.
std::optional<SlabPlan> best_in_one_wave(const SlabWork& work, const DeviceLimits& limits) {
  // For each multiprocessor. Less does not pay for a barrier across the grid, and with more, short
  // blocks use memory better.
  constexpr int kLeastBytes = 32 << 10, kLeastGridBytes = 80 << 10, kMostBytes = 400 << 10;
  // From here on, twice the warps are worth their start.
  constexpr int kWideBlockBytes = 128 << 10;
  const int64_t bytes = work.layout.elements() / work.vector * work.inputs * work.slot_bytes() /
                        limits.multiprocessors;
  const auto suits = [&](int least) { return overridden_flag(Override::one_wave, bytes >= least); };
  if (work.has_row_numbers ||
      bytes > overridden(Override::resident_kilobytes, kMostBytes >> 10) << 10 ||
      !suits(kLeastBytes))
    return std::nullopt;
  const auto under = [&](SlabTuning tuning, Join join) {
    if (bytes >= kWideBlockBytes) tuning.threads *= 2;
    return Planner(work, limits, tuning).in_one_wave(join);
  };
  const auto pair = under(kTuning.pair, Join::kCluster);
  if ((pair && pair->resident) || !limits.may_cooperate || !suits(kLeastGridBytes)) return pair;
  const auto grid = under(kTuning.grid, Join::kGrid);
  return grid ? grid : pair;
}

}  // namespace

bool allows_vectors(const ColumnLayout& layout, int vector) {
  if (is_planar(layout)) return layout.after % vector == 0;
  return layout.row_length() % vector == 0 &&
         aligned_channels(layout, vector) * layout.after <= kMostColumns;
}

SlabPlan plan_slabs(const SlabWork& work, const DeviceLimits& limits) {
  if (!work.reduces && !is_planar(work.layout))
    return Planner(work, limits, kTuning.applied).applied();
  if (work.rereads) {
    if (const auto plan = best_in_one_wave(work, limits)) return *plan;
    if (const auto plan = best_resident(work, limits)) return *plan;
    if (const auto plan = resident_alone(work, limits)) return *plan;
  }
  return Planner(work, limits, kTuning.streamed).streamed();
}

ReadAhead plan_read_ahead(const SlabWork& work, const SlabPlan& plan, const DeviceLimits& limits) {
  const ColumnLayout& layout = work.layout;
  const int64_t bytes = layout.elements() * work.element_bytes;
  const int64_t blocks = layout.outer * plan.slabs * plan.parts;
  const int64_t piece = bytes / blocks / kSectorBytes * kSectorBytes;
  const int64_t lead = read_ahead_bytes(limits) / work.inputs;
  // Blocks go through memory in order only from one outer index to the next, if they interleave.
  const int64_t disorder = plan.planar     ? piece
                           : !work.reduces ? piece * plan.slabs
                                           : bytes / layout.outer;
  if (piece == 0 || disorder > 2 * lead || bytes < 4 * lead) return {};
  const int64_t skipped = ceil_div(std::max(lead, disorder), piece);
  return {static_cast<uint32_t>(skipped * piece), static_cast<uint32_t>(piece),
          static_cast<uint32_t>(std::max<int64_t>(blocks - skipped, 0))};
}

}  // namespace jaxnorm::gpu
