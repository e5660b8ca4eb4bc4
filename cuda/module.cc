// jaxnorm._cuda
#include "common/ffi/module.h"

#include <nanobind/stl/string.h>

#include "cuda/ops/ops.h"
#include "cuda/tuning/fold_plan.h"
#include "cuda/tuning/row_plan.h"
#include "cuda/tuning/slab_plan.h"

namespace jaxnorm::gpu {
namespace {

struct Backend {
  using Context = xla::ffi::PlatformStream<Stream>;
  using Handle = Stream;

  static void run(const auto& problem, Workspace workspace, Stream stream) {
    gpu::run(problem, workspace, stream);
  }
};

}  // namespace

NB_MODULE(_cuda, module) {
  using namespace nanobind::literals;
  Module<Backend>::define(module);
  module.attr("architectures") = JAXNORM_ARCHITECTURES;
  module.def("why_unusable", &why_unusable, "device"_a);
  module.def("cap_limits", &cap_limits, "shared_bytes_per_block"_a = 0, "cluster_blocks"_a = 0,
             "resident_blocks"_a = 0);
  module.def("force_plan", &force_plan, "packs"_a = 0, "block_threads"_a = 0, "stages"_a = 0,
             "walk"_a = 0, "bursts"_a = 0);
  module.def("force_folds", [](int packs) { forced_fold_packs = packs; }, "packs"_a = 0);
  module.def("force_slabs", &force_slabs, "threads"_a = 0, "row_bytes"_a = 0,
             "block_kilobytes"_a = 0, "resident_kilobytes"_a = 0, "streamed_rows"_a = 0,
             "ahead_kilobytes"_a = 0);
}

}  // namespace jaxnorm::gpu
