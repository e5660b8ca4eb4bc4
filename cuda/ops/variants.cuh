// Chooses among an operation's compiled kernels by the types of its arrays.
//
// With 16-bit types a row's arithmetic nearly fills the time that its bytes take, so the usual
// calls get kernels with few run-time choices. Everything else takes the general kernel, which at
// float32's bytes has time to spare.
#pragma once

#include <initializer_list>

#include "cuda/core/pack.cuh"

namespace jaxnorm::gpu {

// Calls `specialised(OneType<T>{})` if the options are `usual` and all `arrays` that are present
// have the 16-bit type of the first. Otherwise calls `general(AnyType<Real>{})`.
template <typename Specialised, typename General>
void with_types(std::initializer_list<Buffer> arrays, bool usual, Specialised specialised,
                General general) {
  const Dtype dtype = arrays.begin()->dtype;
  for (const Buffer& array : arrays) usual &= !array || array.dtype == dtype;
  if (usual && dtype == Dtype::kBfloat16) {
    specialised(OneType<Bfloat16>{});
  } else if (usual && dtype == Dtype::kFloat16) {
    specialised(OneType<Float16>{});
  } else if (dtype == Dtype::kFloat64) {
    general(AnyType<double>{});
  } else {
    general(AnyType<float>{});
  }
}

// How many packs a thread can hold: float64 is untuned, and gets one.
template <typename Types>
constexpr int max_packs(int specialised, int general) {
  return sizeof(typename Types::Real) == 8 ? 1 : Types::kUniform ? specialised : general;
}

}  // namespace jaxnorm::gpu
