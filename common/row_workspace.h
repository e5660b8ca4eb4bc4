// What the row engines keep in the workspace. jaxnorm/primitives/ffi/workspace.py sizes it for
// both.
#pragma once

#include <span>

#include "common/row_layout.h"

namespace jaxnorm {

// A row has at most ceil((width + 7) / narrowest_tile) tiles, if `input_bytes` are read for each
// element. Two rows of such a tile fit the smallest card's shared memory.
constexpr int narrowest_tile(int input_bytes) { return lesser(2048, 16384 / input_bytes); }
// An operation reads at most this many arrays of x's shape, and takes at most this many column
// sums.
inline constexpr int kMaxInputs = 4;
inline constexpr int kMaxSums = 4;

// A column sum is taken in parts, stored as (groups, parts, width) and then added in a fixed order.
// One part needs no room: it is the result.
inline int64_t parts_that_fit(const RowLayout& layout, std::span<const Buffer> sums,
                              const Workspace& workspace) {
  int64_t part_bytes = 0;
  for (const Buffer& sum : sums) {
    if (sum) part_bytes += layout.groups * layout.width * size_of(sum.dtype);
  }
  if (part_bytes == 0) return layout.steps;
  return greater<int64_t>(1, lesser(layout.steps, workspace.bytes() / part_bytes));
}

struct PartialSums {
  Dtype dtype;
  int64_t groups;
  int64_t parts;
  int64_t width;
  int count;
  const void* partial[kMaxSums];  // (groups, parts, width)
  void* total[kMaxSums];          // (groups, width)
};

// Sets `places` to where each sum's parts go, and returns what is then left to add.
inline PartialSums place_sums(int64_t groups, int64_t width, std::span<const Buffer> sums,
                              int64_t parts, Workspace& workspace, void* (&places)[kMaxSums]) {
  PartialSums left{{}, groups, parts, width, 0, {}, {}};
  for (size_t index = 0; index < sums.size(); ++index) {
    places[index] = sums[index].data;
    if (!sums[index] || parts == 1) continue;
    left.dtype = sums[index].dtype;
    places[index] = workspace.take(groups * parts * width * size_of(left.dtype));
    left.partial[left.count] = places[index];
    left.total[left.count++] = sums[index].data;
  }
  return left;
}

}  // namespace jaxnorm
