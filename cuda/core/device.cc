#include "cuda/core/device.h"

#include <algorithm>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

#include "cuda/tuning/overrides.h"
#include "cuda/vendor/runtime.h"

namespace jaxnorm::gpu {
namespace {

// Remembers what the driver answered, safely under threads.
template <typename Key, typename Value>
class Memo {
 public:
  template <typename Ask>
  Value get(const Key& key, Ask ask) {
    const std::lock_guard lock(mutex_);
    auto found = answers_.find(key);
    if (found == answers_.end()) found = answers_.emplace(key, ask()).first;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> answers_;
};

DeviceLimits limits_of(int device) {
  static Memo<int, DeviceLimits> memo;
  return memo.get(device, runtime::limits);
}

// Once for each kernel: its allowances never change under a launch.
void prepare(const void* kernel, int device) {
  static Memo<std::tuple<const void*, int>, bool> memo;
  memo.get({kernel, device}, [&] {
    runtime::allow_most(kernel, limits_of(device));
    return true;
  });
}

int capped(Override cap, int limit) { return std::min(limit, overridden(cap, limit)); }

}  // namespace

DeviceLimits current_limits() {
  DeviceLimits limits = limits_of(runtime::current_device());
  limits.shared_bytes_per_block = capped(Override::shared_bytes, limits.shared_bytes_per_block);
  limits.cluster_blocks = capped(Override::cluster_blocks, limits.cluster_blocks);
  return limits;
}

int resident_blocks(const void* kernel, const LaunchShape& shape) {
  static Memo<std::tuple<const void*, int, int, int, int>, int> memo;
  const int device = runtime::current_device();
  const int blocks =
      memo.get({kernel, device, shape.threads, shape.shared_bytes, shape.cluster_blocks}, [&] {
        prepare(kernel, device);
        return runtime::resident_blocks(kernel, shape, limits_of(device));
      });
  return capped(Override::resident_blocks, blocks);
}

void launch(const void* kernel, const LaunchShape& shape, const void* argument, Stream stream) {
  if (shape.blocks > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("the problem needs more blocks than a grid can have");
  }
  prepare(kernel, runtime::current_device());
  void* arguments[] = {const_cast<void*>(argument)};
  runtime::launch(kernel, shape, arguments, stream);
}

std::string why_unusable(int device) {
  try {
    const int previous = runtime::current_device();
    runtime::select_device(device);
    std::string problem;
    try {
      runtime::load_a_kernel();
    } catch (const std::runtime_error& error) {
      problem = error.what();
    }
    // Device 0 is the default, and selecting it would create a context on a card that is not ours.
    if (previous != 0) runtime::select_device(previous);
    return problem;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace jaxnorm::gpu
