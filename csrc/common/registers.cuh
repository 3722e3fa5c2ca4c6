// Keeps values in registers. Left alone, ptxas computes whatever comes from the parameters and the thread's index anew
// in every turn of a loop, which can double a short one. It cannot see through a shuffle.
//
// The whole warp must call these.
#pragma once

#include <cstdint>

namespace qlinear {

__device__ inline int kept(int value) { return __shfl_xor_sync(~0u, value, 0); }

__device__ inline uint8_t* kept(uint8_t* shared) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(unsigned(kept(int(__cvta_generic_to_shared(shared))))));
}

// For a value that all lanes share, and that then takes no lane's registers.
__device__ inline int kept_uniform(int value) { return __shfl_sync(~0u, value, 0); }

__device__ inline uint8_t* kept_uniform(uint8_t* shared) {
  return static_cast<uint8_t*>(__cvta_shared_to_generic(unsigned(kept_uniform(int(__cvta_generic_to_shared(shared))))));
}

// For a global address, which the compiler's earlier passes would take apart into a base and an offset.
template <typename T>
__device__ inline const T* kept_whole(const T* address) {
  asm("" : "+l"(address));
  return address;
}

}  // namespace qlinear
