#include <cstring>
#include <thread>

#include "cpu/ops/ops.h"
#include "tests/native/driver.h"

namespace jaxnorm::cpu {
namespace {

struct Backend {
  static void* allocate(size_t bytes) { return ::operator new(bytes, std::align_val_t{64}); }
  static void release(void* data) { ::operator delete(data, std::align_val_t{64}); }
  static void copy(void* target, const void* source, size_t bytes) {
    std::memcpy(target, source, bytes);
  }

  // The one choice is "isa": the best build up to that number that the processor can run.
  static void clear_choices() { choose("isa", std::size(kBuiltIsas)); }
  static void choose(std::string_view, int64_t most) {
    for (const Isa isa : kBuiltIsas) {
      if (static_cast<int>(isa) <= most && is_supported(isa)) choose_isa(name_of(isa));
    }
  }

  static void run(const auto& problem, Workspace workspace) {
    std::vector<std::thread> helpers;
    const Threads threads(
        3, [&](std::function<void()> work) { helpers.emplace_back(std::move(work)); });
    with_isa([&]<Isa kIsa>() { cpu::run<kIsa>(problem, workspace, threads); });
    for (std::thread& helper : helpers) helper.join();
  }
};

}  // namespace
}  // namespace jaxnorm::cpu

int main(int count, char** arguments) {
  return jaxnorm::driver::serve<jaxnorm::cpu::Backend>(count, arguments);
}
