// Keeps values in registers. Left alone, ptxas computes whatever comes from the parameters and the thread's index anew
// in every turn of a loop, which can double a short one. It cannot see through a shuffle.
//
// The whole warp must call these.
#pragma once

namespace qlinear {

__device__ inline int kept(int value) { return __shfl_xor_sync(~0u, value, 0); }

// For a value that all lanes share, and that then takes no lane's registers.
__device__ inline int kept_uniform(int value) { return __shfl_sync(~0u, value, 0); }

}  // namespace qlinear
