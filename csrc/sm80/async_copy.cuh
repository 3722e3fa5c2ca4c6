// cp.async: a few bytes a lane from global to shared memory, tracked in groups that finish in order.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/util.hpp>

namespace qlinear {

// 16 bytes, or zeros if not `inside`.
__device__ inline void copy_async(uint8_t* shared, const void* global, bool inside = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global),
               "r"(inside ? 16 : 0)
               : "memory");
}

__device__ inline void copy_float_async(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global)
               : "memory");
}

template <int kMostBytes>
__device__ inline void copy_with_warp(uint8_t* shared, const uint8_t* global, int bytes, int lane) {
#pragma unroll
  for (int start = 0; start < kMostBytes; start += 32 * 16) {
    const int offset = start + lane * 16;
    if (offset < bytes) copy_async(shared + offset, global + offset);
  }
}

// Waits until at most `pending` groups are in flight, for `pending` in 1..kMost. The instruction takes only a constant.
template <int kMost>
__device__ inline void await_copies(int pending) {
  if (kMost == 1 || pending == kMost) asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
  else if constexpr (kMost > 1) await_copies<kMost - 1>(pending);
}

}  // namespace qlinear
