// Chooses among an operation's compiled kernels by the types of its arrays.
//
// With 16-bit types, a row's arithmetic takes nearly as long as moving its bytes. So common calls
// get specialized kernels, with few choices left to run time. The rest take the general kernel,
// whose extra instructions are hidden behind float32's twice as many bytes.
#pragma once

#include <initializer_list>

#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// Calls `specialized(OneType<T>{})` if the options allow it and all `arrays` that are present
// have the 16-bit type of the first. Otherwise calls `general(AnyType<Real>{})`.
template <typename Specialized, typename General>
void with_types(std::initializer_list<Buffer> arrays, bool can_specialize, Specialized specialized,
                General general) {
  const Dtype dtype = arrays.begin()->dtype;
  for (const Buffer& array : arrays) can_specialize &= !array || array.dtype == dtype;
  if (can_specialize && dtype == Dtype::kBfloat16) {
    specialized(OneType<Bfloat16>{});
  } else if (can_specialize && dtype == Dtype::kFloat16) {
    specialized(OneType<Float16>{});
  } else if (dtype == Dtype::kFloat64) {
    general(AnyType<double>{});
  } else {
    general(AnyType<float>{});
  }
}

// How many packs a thread can hold: float64 is untuned, and gets one.
template <typename Types>
constexpr int max_packs(int specialized, int general) {
  return sizeof(typename Types::Real) == 8 ? 1 : Types::kUniform ? specialized : general;
}

}  // namespace jaxnorm::gpu
