#include "cuda/core/device.h"

#include <atomic>
#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <tuple>

#include "cuda/core/vendor.cuh"

namespace jaxnorm::gpu {
namespace {

__global__ void probe_kernel() {}

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report this error again.
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(error));
}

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

std::atomic<int> shared_bytes_cap{0};
std::atomic<int> cluster_blocks_cap{0};
std::atomic<int> resident_blocks_cap{0};

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  return device;
}

cudaFuncAttributes attributes_of(const void* kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes;
}

// A launch configuration, with the attribute that it points to.
class Config {
 public:
  Config(const LaunchShape& shape, Stream stream) {
    if (shape.blocks > std::numeric_limits<int32_t>::max()) {
      throw std::invalid_argument("the problem needs more blocks than a grid can have");
    }
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    config_.gridDim = dim3(shape.blocks);
    config_.blockDim = dim3(shape.threads);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = stream;
    config_.attrs = &cluster_;
    config_.numAttrs = shape.cluster_blocks > 1;
  }
  Config(const Config&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute cluster_{};
  cudaLaunchConfig_t config_{};
};

DeviceLimits query_limits(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device), "reading the device's limits");
    return value;
  };
  DeviceLimits limits{
      .warp_size = kWarpSize,
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .cache_bytes = attribute(cudaDevAttrL2CacheSize),
      .cluster_blocks = 1,
  };
  // A new card can be running code compiled for an old one, which has no cluster instructions.
  const auto* probe = reinterpret_cast<const void*>(probe_kernel);
  if (attribute(cudaDevAttrClusterLaunch) && attributes_of(probe).ptxVersion >= 90) {
    // Asked for blocks that fill a multiprocessor, as the largest plans' do.
    const LaunchShape full{kMaxClusterBlocks, kMaxBlockThreads, limits.shared_bytes_per_block};
    check(
        cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, full.shared_bytes),
        "allowing shared memory");
    check(cudaFuncSetAttribute(probe, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
    check(cudaOccupancyMaxPotentialClusterSize(&limits.cluster_blocks, probe,
                                               Config(full, nullptr).get()),
          "finding the largest cluster");
    limits.cluster_blocks = greater(1, lesser(limits.cluster_blocks, kMaxClusterBlocks));
  }
  return limits;
}

DeviceLimits limits_of(int device) {
  static Memo<int, DeviceLimits> memo;
  return memo.get(device, [&] { return query_limits(device); });
}

// Raises a kernel's allowances to the device's limits, once: they never change under a launch.
void prepare(const void* kernel, int device) {
  static Memo<std::tuple<const void*, int>, bool> memo;
  memo.get({kernel, device}, [&] {
    const DeviceLimits limits = limits_of(device);
    const int dynamic = limits.shared_bytes_per_block - attributes_of(kernel).sharedSizeBytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic),
          "allowing shared memory");
    if (limits.cluster_blocks > 1) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allowing large clusters");
    }
    return true;
  });
}

}  // namespace

DeviceLimits current_limits() {
  DeviceLimits limits = limits_of(current_device());
  if (const int cap = shared_bytes_cap) {
    limits.shared_bytes_per_block = lesser(limits.shared_bytes_per_block, cap);
  }
  if (const int cap = cluster_blocks_cap)
    limits.cluster_blocks = lesser(limits.cluster_blocks, cap);
  return limits;
}

void cap_limits(int shared_bytes_per_block, int cluster_blocks, int resident_blocks) {
  resident_blocks_cap = resident_blocks;
  shared_bytes_cap = shared_bytes_per_block;
  cluster_blocks_cap = cluster_blocks;
}

int resident_blocks(const void* kernel, const LaunchShape& shape) {
  static Memo<std::tuple<const void*, int, int, int, int>, int> memo;
  const int device = current_device();
  const int blocks =
      memo.get({kernel, device, shape.threads, shape.shared_bytes, shape.cluster_blocks}, [&] {
        prepare(kernel, device);
        int count = 0;
        if (shape.cluster_blocks > 1) {
          LaunchShape one_cluster = shape;
          one_cluster.blocks = shape.cluster_blocks;
          check(cudaOccupancyMaxActiveClusters(&count, kernel, Config(one_cluster, nullptr).get()),
                "finding the occupancy");
          return count * shape.cluster_blocks;
        }
        check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, shape.threads,
                                                            shape.shared_bytes),
              "finding the occupancy");
        return count * limits_of(device).multiprocessors;
      });
  const int cap = resident_blocks_cap;
  return cap ? lesser(blocks, cap) : blocks;
}

void launch(const void* kernel, const LaunchShape& shape, const void* argument, Stream stream) {
  prepare(kernel, current_device());
  void* arguments[] = {const_cast<void*>(argument)};
  check(cudaLaunchKernelExC(Config(shape, stream).get(), kernel, arguments), "launching a kernel");
}

std::string why_unusable(int device) {
  try {
    const int previous = current_device();
    check(cudaSetDevice(device), "selecting the device");
    cudaFuncAttributes attributes;
    const cudaError_t loaded = cudaFuncGetAttributes(&attributes, probe_kernel);
    // Device 0 is the default, and selecting it would create a context on a card that is not ours.
    if (previous != 0) check(cudaSetDevice(previous), "selecting the device");
    check(loaded, "loading a kernel");
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace jaxnorm::gpu
