// jaxnorm._cpu
#include "common/ffi/module.h"

#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace {

struct Backend {
  using Context = xla::ffi::ThreadPool;
  using Handle = xla::ffi::ThreadPool;

  static void run(const auto& problem, Workspace workspace, Handle pool) {
    const Threads threads(pool.num_threads(),
                          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); });
    with_isa([&]<Isa kIsa>() { cpu::run<kIsa>(problem, workspace, threads); });
  }
};

}  // namespace

NB_MODULE(_cpu, module) {
  Module<Backend>::define(module);
  nanobind::list supported;
  for (const Isa isa : kBuiltIsas) {
    if (is_supported(isa)) supported.append(name_of(isa));
  }
  module.attr("supported_isas") = supported;
  module.def("isa", [] { return name_of(chosen_isa()); });
  module.def("choose_isa", &choose_isa);
}

}  // namespace jaxnorm::cpu
