// Copies that report to an mbarrier, and the ring that they fill.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/async_copy.cuh"

namespace qlinear {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

// A position in a ring of stages. The phase flips with every lap.
struct RingCursor {
  int stage = 0;
  int phase = 0;

  __device__ void advance(int stages, int stride = 1, int first = 0) {
    if ((stage += stride) >= stages) stage = first, phase ^= 1;
  }
};

__device__ inline void copy_bulk(uint8_t* shared, const void* global, int bytes, Barrier& done, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(cute::cast_smem_ptr_to_uint(shared)),
      "l"(global), "r"(bytes), "r"(cute::cast_smem_ptr_to_uint(&done)), "l"(uint64_t(hint))
      : "memory");
}

}  // namespace qlinear
