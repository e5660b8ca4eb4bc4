// How a column operation sees its arrays: as (outer, before, groups, members, after).
//
// A *channel* is one member of one group. The operation reduces over `before`, `members` and
// `after`. So channels-last images have after = 1, and channels-first ones before = 1, unless the
// batch is reduced too.
#pragma once

#include "common/buffer.h"

namespace jaxnorm {

// The workspace holds this many numbers for a channel's summary.
// jaxnorm/primitives/ffi/workspace.py sizes it, also for sums along rows over slabs that are at
// least this wide.
inline constexpr int kChannelSummarySize = 5;
inline constexpr int kNarrowestRowSum = 32;

struct ColumnLayout {
  int64_t outer;
  int64_t before;
  int64_t groups;
  int64_t members;
  int64_t after;

  JAXNORM_INLINE int64_t channels() const { return groups * members; }
  JAXNORM_INLINE int64_t row_length() const { return channels() * after; }
  JAXNORM_INLINE int64_t per_channel() const { return before * after; }
  JAXNORM_INLINE int64_t elements() const { return outer * before * row_length(); }
};

// A few numbers for each outer index, or the same for all.
struct Table : Buffer {
  // An entry as it was loaded. Only one of the two is in use.
  template <typename Real>
  struct Entry {
    Real wide;
    uint16_t narrow;
  };

  int64_t outer_stride = 0;

  // For a table that is known to hold the arithmetic's type.
  template <typename Real>
  JAXNORM_INLINE Real real_at(int64_t outer, int64_t index, Real absent = 0) const {
    return data ? as<Real>()[index + outer * outer_stride] : absent;
  }

  // Loading and converting are separate, so that a GPU can issue several loads before it waits for
  // one.
  template <typename Real>
  JAXNORM_INLINE Entry<Real> load(int64_t outer, int64_t index) const {
    index += outer * outer_stride;
    Entry<Real> entry{};
    if (data && !is_narrow<Real>()) entry.wide = as<Real>()[index];
    if (data && is_narrow<Real>()) entry.narrow = as<uint16_t>()[index];
    return entry;
  }

  template <typename Real>
  JAXNORM_INLINE Real value_of(Entry<Real> entry) const {
    if (!is_narrow<Real>()) return entry.wide;
    const uint32_t bits = entry.narrow, size = bits & 0x7fff;
    if (dtype == Dtype::kBfloat16) return bits_as<float>(bits << 16);
    const float value = size < 0x400
                            ? size * 0x1p-24f
                            : bits_as<float>((size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23));
    return bits & 0x8000 ? -value : value;
  }

  // 0 if the table is absent.
  template <typename Real>
  JAXNORM_INLINE Real at(int64_t outer, int64_t index) const {
    return value_of(load<Real>(outer, index));
  }

 private:
  template <typename Real>
  JAXNORM_INLINE bool is_narrow() const {
    return sizeof(Real) == 4 && dtype != Dtype::kFloat32;
  }
};

// A problem may have one of two hooks. The engines call `close_channel` with the summary of a whole
// channel, and merge what it returns over the group; of its callers, one `stores`. They call
// `close_group` once, with the summary of a whole group.

template <typename Problem, typename Summary>
concept ClosesChannels = requires(const Problem problem, Summary summary) {
  problem.close_channel(0, 0, summary, true);
};

template <typename Problem, typename Summary>
JAXNORM_INLINE Summary close_channel(const Problem& problem, int64_t outer, int64_t channel,
                                     Summary summary, [[maybe_unused]] bool stores) {
  if constexpr (ClosesChannels<Problem, Summary>)
    summary = problem.close_channel(outer, channel, summary, stores);
  return summary;
}

template <typename Problem, typename Summary>
JAXNORM_INLINE void close_group(const Problem& problem, int64_t outer, int64_t group,
                                Summary summary) {
  if constexpr (requires { problem.close_group(outer, group, summary); })
    problem.close_group(outer, group, summary);
}

// For channels that are summarised in parts: each part's summary, and then each channel's.
struct ChannelTable {
  void* data;
  int64_t channels;  // Of all outer indices.
  int64_t parts;

  static int64_t parts_that_fit(const ColumnLayout& layout, Dtype arithmetic,
                                const Workspace& workspace) {
    return workspace.bytes() /
               (layout.outer * layout.channels() * kChannelSummarySize * size_of(arithmetic)) -
           1;
  }

  static ChannelTable in(Workspace& workspace, const ColumnLayout& layout, int64_t parts,
                         Dtype arithmetic) {
    const int64_t channels = layout.outer * layout.channels();
    return {workspace.take(channels * (parts + 1) * kChannelSummarySize * size_of(arithmetic)),
            channels, parts};
  }

  template <typename Summary>
  JAXNORM_INLINE Summary* merged() const {
    return static_cast<Summary*>(data);
  }

  template <typename Summary>
  JAXNORM_INLINE Summary* parts_of(int64_t channel) const {
    return merged<Summary>() + channels + channel * parts;
  }
};

}  // namespace jaxnorm
