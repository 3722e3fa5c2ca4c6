// cp.async: a few bytes a lane from global to shared memory, tracked in groups that finish in order.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_desc.hpp>
#include <cute/arch/util.hpp>

namespace qlinear {

// 16 bytes, or zeros if not `inside`.
__device__ inline void copy_async(uint8_t* shared, const void* global, bool inside = true) {
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip; }" ::"r"(
                   cute::cast_smem_ptr_to_uint(shared)),
               "l"(global), "r"(int(inside))
               : "memory");
}

// Hopper's encodings; other GPUs go without.
using CacheHint = cute::TMA::CacheHintSm90;

// `shared` must be kept(): given a uniform part to add to it, ptxas 13.0 writes an illegal instruction.
__device__ inline void copy_async(uint8_t* shared, const void* global, CacheHint policy, bool inside = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, skip, %3; "
      "}" ::"r"(cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(int(inside)), "l"(uint64_t(policy))
      : "memory");
#else
  copy_async(shared, global, inside);
#endif
}

__device__ inline void copy_float_async(float* shared, const float* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(shared)), "l"(global)
               : "memory");
}

__device__ inline void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace qlinear
