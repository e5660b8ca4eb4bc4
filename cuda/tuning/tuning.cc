#include "cuda/tuning/tuning.h"

#include "cuda/tuning/overrides.h"
#include "cuda/tuning/sm90.h"

namespace jaxnorm::gpu {

const Tuning& tuning_of(const DeviceLimits& device) {
  switch (device.architecture) {
    case 90:
    default:  // A card without a table of its own.
      return sm90::kTuning;
  }
}

const RowTuning& tuning_for(const RowJob& job, const DeviceLimits& device) {
  static constexpr RowTuning kDefaults;
  if (!overridden_flag(Override::table, true)) return kDefaults;
  const unsigned options = job.options | option::when(job.has_sums(), option::kColumnSums) |
                           option::when(job.is_ragged(), option::kRagged);
  for (const auto& [key, tuning] : tuning_of(device).rows) {
    if (key.op == job.op && key.types & size_of(job.dtype) && job.layout.width >= key.from_width &&
        (options & (key.with | key.without)) == key.with)
      return tuning;
  }
  return kDefaults;
}

int read_ahead_bytes(const DeviceLimits& device) {
  return overridden(Override::ahead_kilobytes, device.cache_bytes / 10 >> 10) << 10;
}

}  // namespace jaxnorm::gpu
