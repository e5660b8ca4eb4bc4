// The row engine's shortest walk: a team takes one row, straight from memory to registers.
//
// It offers what the lightest forward operations use of a RowWalk, and leaves out that one's set-up
// and rare cases. Twice the threads then fit a multiprocessor, and blocks go through memory in
// order.
#pragma once

#include "cuda/core/copies.cuh"
#include "cuda/core/pack.cuh"
#include "cuda/engine/direct_job.h"
#include "cuda/engine/walk.cuh"

namespace jaxnorm::gpu {

// For whole aligned packs of one 16-bit type. Parameters of the type `Given` come from L1 where
// they are used. With `void`, they have either type and are loaded at once, for calls bound by
// latency.
template <typename Op, DirectForm kForm, int kPacks, typename Given>
class DirectWalk {
  using Stored = typename Op::Types::Stored;
  using Places = Runs<kPacks, kForm == DirectForm::kNarrow ? kMinTeam : kRunLanes>;
  static constexpr int kPackStride = Places::kPackStride;

 public:
  using Real = float;
  using Held = Values<Real, kPacks>;
  static constexpr bool kHasTiles = kForm == DirectForm::kCluster, kIsDirect = true,
                        kIsSolo = false;

  JAXNORM_DEVICE DirectWalk(const DirectPlan& plan, WalkStorage<Real>& storage)
      : plan_(plan),
        row_(kHasTiles ? blockIdx.x / plan.by_tiles
                       : blockIdx.x * plan.teams_in_block + (threadIdx.x >> plan.team_shift)),
        first_(tile() * plan.tile_width + Places::first_column(rank())),
        offset_(uint64_t{row_} * plan.width + first_),
        left_(has_row() ? plan.width - first_ : 0),
        left_to_read_(kMasksOverhang<Op> && plan.last_read ? up_to_last_read() : left_),
        streams_(fetch()),
        team_(kForm == DirectForm::kNarrow ? kMinTeam : plan.tiling.team, storage.team),
        mail_(storage.mail) {
    if (!std::is_void_v<Given> && threadIdx.x == 0 && offset_ < plan.burst_end) {
      unrolled<Op::kStreams>([&](int s) {
        prefetch_run(plan.streams[s].as<Stored>() + offset_ + plan.burst_lead, plan.burst_bytes);
      });
    }
    if (kHasTiles) mail_.open();
  }

  JAXNORM_DEVICE auto columns(const Parameter& parameter) const {
    return values_of<false>(parameter, 0);
  }
  JAXNORM_DEVICE auto factors(const Parameter& parameter, Real offset = 0) const {
    return values_of<true>(parameter, parameter ? offset : 1);
  }

  template <typename T>
  JAXNORM_DEVICE T number(const Parameter& parameter) const {
    return parameter.as<T>()[offset_in(parameter)];
  }

  JAXNORM_DEVICE uint32_t kept(const Parameter& where) const {
    uint32_t bits = Held::kEveryElement;
    rarely(left_to_read_ < (kPacks - 1) * kPackStride + kPackSize, [&] {
      bits = 0;
      unrolled<kPacks>(
          [&](int p) { bits |= pack_bits(p * kPackStride, left_to_read_) << p * kPackSize; });
    });
    if (!where) return bits;
    const uint8_t* source = where.as<uint8_t>() + offset_in(where) + first_;
    return bits & load_flags<kPacks>(source, kPackStride, [&](int p) { return is_live(p); });
  }

  JAXNORM_DEVICE bool next_row() { return ++visits_ == 1; }
  JAXNORM_DEVICE bool has_row() const { return kHasTiles || row_ < plan_.rows; }
  JAXNORM_DEVICE int64_t row() const { return row_; }
  JAXNORM_DEVICE Team<Real>& team() { return team_; }
  JAXNORM_DEVICE int rank_in_row() const { return tile() == 0 ? rank() : kMaxBlockThreads; }

  JAXNORM_DEVICE Held read(int stream) const { return widened(streams_.of[stream]); }

  JAXNORM_DEVICE uint32_t inside() const {
    uint32_t bits = 0;
    unrolled<kPacks>([&](int p) { bits |= is_live(p) ? 0xffu << p * kPackSize : 0; });
    return opaque(bits);
  }

  template <typename Terms>
  JAXNORM_DEVICE Terms pool(Terms terms) {
    return kHasTiles ? mail_.merge_all(terms, tile(), plan_.tiling.tiles) : terms;
  }

  JAXNORM_DEVICE Count<Real> pool_count() const { return plan_.count; }

  template <typename Summary, typename OfPool>
  JAXNORM_DEVICE bool summarize(Summary& summary, OfPool of_pool) {
    summary = of_pool();
    return true;
  }

  JAXNORM_DEVICE void write(const Buffer& result, const Held& values) const {
    Stored* const target = result.as<Stored>() + offset_;
    unrolled<kPacks>([&](int p) {
      Pack<Stored>::from(values.pack(p)).store_if(is_live(p), target + p * kPackStride);
    });
  }

 private:
  template <typename T>
  struct Packs {
    Pack<T> pack[kPacks];
  };
  struct Fetched {
    Packs<Stored> of[Op::kStreams];
  };

  // Asking for a pack's first element loads that pack.
  template <bool kOffset>
  struct Deferred {
    const Given* first;
    int left;
    Real offset;
    mutable Real pack[kPackSize] = {};

    JAXNORM_DEVICE Real operator[](int i) const {
      if (const int at = i / kPackSize * kPackStride; i % kPackSize == 0) {
        Pack<Given>::template load_if<true>(at < left, first + at).widen_to(pack);
      }
      return kOffset ? pack[i % kPackSize] + offset : pack[i % kPackSize];
    }
  };

  JAXNORM_DEVICE uint32_t rank() const { return threadIdx.x & ((1 << plan_.team_shift) - 1); }
  JAXNORM_DEVICE uint32_t tile() const { return kHasTiles ? blockIdx.x % plan_.by_tiles : 0; }
  JAXNORM_DEVICE bool is_live(int pack) const { return pack * kPackStride < left_; }

  JAXNORM_DEVICE int up_to_last_read() const {
    const int last = lesser<int>(greater(number<int32_t>(plan_.last_read), -1), plan_.width);
    return lesser<int>(last + 1 - first_, left_);
  }

  JAXNORM_DEVICE int64_t offset_in(const Parameter& parameter) const {
    // Other calls with groups take a RowWalk, which reads their parameters less often.
    if (kForm == DirectForm::kLikeWalk) return 0;
    return plan_.groups.offset_in(parameter, lesser(row_, plan_.rows - 1));
  }

  template <bool kCached, typename T>
  JAXNORM_DEVICE static Packs<T> load(const T* first, int left) {
    Packs<T> packs;
    unrolled<kPacks>([&](int p) {
      const int at = p * kPackStride;
      packs.pack[p] = Pack<T>::template load_if<kCached>(at < left, first + at);
    });
    return packs;
  }

  template <typename T>
  JAXNORM_DEVICE static Held widened(const Packs<T>& packs) {
    Held values;
    unrolled<kPacks>([&](int p) { packs.pack[p].widen_to(values.pack(p)); });
    return values;
  }

  template <bool kOffset>
  JAXNORM_DEVICE auto values_of(const Parameter& parameter, Real offset) const {
    const int64_t first = offset_in(parameter) + first_;
    const int left = parameter ? left_ : 0;
    if constexpr (std::is_void_v<Given>) {
      Held values = parameter.dtype == Dtype::kFloat32
                        ? widened(load<true>(parameter.as<float>() + first, left))
                        : widened(load<true>(parameter.as<Stored>() + first, left));
      if (kOffset && offset != 0) unrolled<Held::kSize>([&](int i) { values[i] += offset; });
      return values;
    } else {
      return Deferred<kOffset>{parameter.as<Given>() + first, left, offset};
    }
  }

  JAXNORM_DEVICE Fetched fetch() const {
    static_assert(Op::kStreams <= kSureStreams);
    Fetched fetched;
    unrolled<Op::kStreams>([&](int s) {
      fetched.of[s] = load<false>(plan_.streams[s].as<Stored>() + offset_, left_to_read_);
    });
    return fetched;
  }

  const DirectPlan& plan_;
  const uint32_t row_;
  const uint32_t first_;  // The thread's first column.
  const int64_t offset_;
  const int left_;  // The columns from there to the row's end. 0 for a team without a row.
  const int left_to_read_;
  const Fetched streams_;
  Team<Real> team_;
  ClusterMail mail_;
  int visits_ = 0;
};

}  // namespace jaxnorm::gpu
