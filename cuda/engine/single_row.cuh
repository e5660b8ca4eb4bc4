// The row engine's walk for a call with few rows, whose time is latency and not bytes.
//
// A block takes one row, straight from memory to registers. It holds the same columns as in a
// RowWalk, so the sums have the same order. Most of a RowWalk's set-up and all its rare cases are
// left out: fetching their instructions would take longer than the row.
#pragma once

#include "cuda/core/team.cuh"
#include "cuda/engine/tile.cuh"
#include "cuda/engine/walk_plan.h"

namespace jaxnorm::gpu {

// For one 16-bit type, whole aligned packs, a single group, and parameters that are `is_plain`.
template <typename Op, int kPacks>
class SingleRow {
  using Types = typename Op::Types;
  using Stored = typename Types::Stored;
  static constexpr int kPackStride = Tile<float, kPacks>::kPackStride;

 public:
  using Real = float;
  using Held = Values<Real, kPacks>;

  JAXNORM_DEVICE SingleRow(const WalkPlan& plan, typename Team<Real>::Storage& storage)
      : plan_(plan),
        width_(plan.layout.width),
        first_(threadIdx.x / kRunLanes * kRunLanes * Held::kSize +
               threadIdx.x % kRunLanes * kPackSize),
        offset_(blockIdx.x * width_ + first_),
        streams_(fetch()),
        team_(plan.tiling.team, storage) {}

  JAXNORM_DEVICE Held columns(const Parameter& parameter, Real absent = 0) const {
    if (!parameter) return Held::filled(absent);
    return parameter.dtype == Dtype::kFloat32 ? widened(load(parameter.as<float>() + first_))
                                              : widened(load(parameter.as<Stored>() + first_));
  }

  JAXNORM_DEVICE bool next_row() { return ++visits_ == 1; }
  JAXNORM_DEVICE bool has_row() const { return true; }
  JAXNORM_DEVICE int64_t row() const { return blockIdx.x; }
  JAXNORM_DEVICE int tile_size() const { return width_; }
  JAXNORM_DEVICE Team<Real>& team() { return team_; }
  JAXNORM_DEVICE int rank_in_row() const { return threadIdx.x; }
  JAXNORM_DEVICE Held read(int stream) const { return widened(streams_.of[stream]); }

  JAXNORM_DEVICE uint32_t inside() const {
    uint32_t bits = 0;
    unrolled<kPacks>([&](int p) { bits |= is_live(p) ? 0xffu << p * kPackSize : 0; });
    return opaque(bits);
  }

  template <typename Summary, typename OfTile>
  JAXNORM_DEVICE bool summarize(Summary& summary, OfTile of_tile) {
    summary = of_tile();
    return true;
  }

  JAXNORM_DEVICE void write(const Buffer& result, const Held& values) const {
    unrolled<kPacks>([&](int p) {
      Stored* const target = result.as<Stored>() + offset_ + p * kPackStride;
      Pack<Stored>::from(values.pack(p)).store_if(is_live(p), target);
    });
  }

  JAXNORM_DEVICE static Held rounded(Dtype, Held values) {
    unrolled<kPacks>([&](int p) { Pack<Stored>::from(values.pack(p)).widen_to(values.pack(p)); });
    return values;
  }

 private:
  template <typename T>
  struct Packs {
    Pack<T> pack[kPacks];
  };
  struct Fetched {
    Packs<Stored> of[Op::kStreams];
  };

  JAXNORM_DEVICE bool is_live(int pack) const { return first_ + pack * kPackStride < width_; }

  template <typename T>
  JAXNORM_DEVICE Packs<T> load(const T* source) const {
    Packs<T> packs{};
    unrolled<kPacks>([&](int p) {
      if (is_live(p)) packs.pack[p] = Pack<T>::load(source + p * kPackStride);
    });
    return packs;
  }

  template <typename T>
  JAXNORM_DEVICE static Held widened(const Packs<T>& packs) {
    Held values;
    unrolled<kPacks>([&](int p) { packs.pack[p].widen_to(values.pack(p)); });
    return values;
  }

  JAXNORM_DEVICE Fetched fetch() const {
    static_assert(Op::kStreams <= kSureStreams);
    Fetched fetched;
    unrolled<Op::kStreams>(
        [&](int s) { fetched.of[s] = load(plan_.streams.buffer[s].as<Stored>() + offset_); });
    return fetched;
  }

  const WalkPlan& plan_;
  const int width_;
  const int first_;  // The thread's first column.
  const int offset_;
  const Fetched streams_;
  Team<Real> team_;
  int visits_ = 0;
};

}  // namespace jaxnorm::gpu
