// The instruction sets that the kernels are compiled for, and which of them runs.
#pragma once

#include <iterator>
#include <utility>

namespace jaxnorm::cpu {

// The baseline is SSE2 on x86-64 and NEON on Arm.
enum class Isa { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
inline constexpr Isa kBuiltIsas[] = {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512};
#else
inline constexpr Isa kBuiltIsas[] = {Isa::kBaseline};
#endif

const char* name_of(Isa isa);
bool is_supported(Isa isa);

// The best that this processor supports, until `choose_isa` names another.
Isa chosen_isa();
void choose_isa(const char* name);

template <typename Body>
void with_isa(Body body) {
  const Isa isa = chosen_isa();
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((isa == kBuiltIsas[kIndex] ? body.template operator()<kBuiltIsas[kIndex]>() : void()), ...);
  }(std::make_index_sequence<std::size(kBuiltIsas)>{});
}

}  // namespace jaxnorm::cpu
