// cp.async: a few bytes a lane from global to shared memory, tracked in groups that finish in order.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/util.hpp>

namespace qlinear {

// 16 bytes, or zeros if not `inside`.
__device__ inline void copy_async(uint8_t* shared, const void* global, bool inside = true) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
                   cute::cast_smem_ptr_to_uint(shared)),
               "l"(global), "r"(int(inside))
               : "memory");
}

__device__ inline void copy_float_async(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global)
               : "memory");
}

__device__ inline void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int kMostBytes>
__device__ inline void copy_with_warp(uint8_t* shared, const uint8_t* global, int bytes, int lane) {
#pragma unroll
  for (int start = 0; start < kMostBytes; start += 32 * 16) {
    const int offset = start + lane * 16;
    if (offset < bytes) copy_async(shared + offset, global + offset);
  }
}

}  // namespace qlinear
