// What the Python module of every back end holds.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>

#include "common/ffi/targets.h"

namespace jaxnorm {

// XLA decodes a `Backend::Context` into the `Backend::Handle` that `Backend::run` takes last.
// `Backend::initialize<Problem>()`, if there is one, runs before any of a program's kernels.
template <typename Backend>
class Module {
 public:
  static void define(nanobind::module_& module) {
    nanobind::dict handlers;
    for_each_target([&]<typename Read>(const std::string& name, Read) {
      using Problem = typename Read::Problem;
      nanobind::dict stages;
      stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(&handler<Read>));
      if constexpr (requires { Backend::template initialize<Problem>(); })
        stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(&initializer<Problem>));
      handlers[name.c_str()] = stages;
    });
    module.attr("handlers") = handlers;
    module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
    module.def("calls", [] { return calls_.load(); }, "How many calls the kernels have served.");
  }

 private:
  template <typename Problem>
  static XLA_FFI_Error* initializer(XLA_FFI_CallFrame* frame) {
    static const auto* bound =
        xla::ffi::Ffi::BindInitialize()
            .RemainingArgs()
            .RemainingRets()
            .Attrs()
            .To(
                [](xla::ffi::RemainingArgs, xla::ffi::RemainingRets, xla::ffi::Dictionary) {
                  return error_of(Backend::template initialize<Problem>);
                },
                {xla::ffi::Traits::kCmdBufferCompatible})
            .release();
    return bound->Call(frame);
  }

  template <typename Read>
  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    // Never destroyed: XLA's threads can outlive static destructors.
    static const auto* bound = xla::ffi::Ffi::Bind()
                                   .Ctx<typename Backend::Context>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attrs()
                                   .To(&handle<Read>, {xla::ffi::Traits::kCmdBufferCompatible})
                                   .release();
    return bound->Call(frame);
  }

  template <typename Read>
  static xla::ffi::Error handle(typename Backend::Handle context, xla::ffi::RemainingArgs operands,
                                xla::ffi::RemainingRets results, xla::ffi::Dictionary attributes) {
    return error_of([&] {
      typename Read::Kind call(operands, results, attributes);
      const auto problem = Read::read(call);
      Backend::run(problem, call.finish(), context);
      calls_.fetch_add(1, std::memory_order_relaxed);
    });
  }

  template <typename Work>
  static xla::ffi::Error error_of(Work work) {
    try {
      work();
      return xla::ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return xla::ffi::Error::InvalidArgument(std::string("jaxnorm: ") + error.what());
    } catch (const std::exception& error) {
      return xla::ffi::Error::Internal(std::string("jaxnorm: ") + error.what());
    }
  }

  static inline std::atomic<int64_t> calls_{0};
};

}  // namespace jaxnorm
