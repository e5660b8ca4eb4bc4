#include "cpu/core/isa.h"

#include <atomic>
#include <stdexcept>
#include <string>

namespace jaxnorm::cpu {
namespace {

Isa best_isa() {
  Isa best = Isa::kBaseline;
  for (const Isa isa : kBuiltIsas) best = is_supported(isa) ? isa : best;
  return best;
}

std::atomic<Isa> chosen{best_isa()};

}  // namespace

const char* name_of(Isa isa) {
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline";
}

// These are the extensions that CMakeLists.txt turns on for each build.
bool is_supported(Isa isa) {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::kAvx2) return avx2;
  if (isa == Isa::kAvx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::kBaseline;
}

Isa chosen_isa() { return chosen.load(std::memory_order_relaxed); }

void choose_isa(const char* name) {
  for (const Isa isa : kBuiltIsas) {
    if (is_supported(isa) && std::string(name) == name_of(isa)) {
      chosen = isa;
      return;
    }
  }
  throw std::invalid_argument(std::string("this processor cannot run the build ") + name);
}

}  // namespace jaxnorm::cpu
