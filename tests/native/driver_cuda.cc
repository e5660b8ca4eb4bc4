#include <cuda_runtime_api.h>

#include "cuda/ops/ops.h"
#include "cuda/tuning/overrides.h"
#include "tests/native/driver.h"

namespace jaxnorm::gpu {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Backend {
  static void* allocate(size_t bytes) {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes));
    return data;
  }
  static void release(void* data) { cudaFree(data); }
  static void copy(void* target, const void* source, size_t bytes) {
    check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
  }

  static void clear_choices() { clear_overrides(); }
  static void choose(std::string_view name, int64_t value) { set_override(name, value); }

  template <typename Problem>
  static void run(const Problem& problem, Workspace workspace) {
    load_kernels_for<Problem>();
    gpu::run(problem, workspace, nullptr);
    check(cudaDeviceSynchronize());
  }
};

}  // namespace
}  // namespace jaxnorm::gpu

int main(int count, char** arguments) {
  return jaxnorm::driver::serve<jaxnorm::gpu::Backend>(count, arguments);
}
