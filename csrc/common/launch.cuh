// Launching a kernel so that it may overlap the tail of the one before it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "common/device.h"
#include "common/problem.h"
#include "common/registers.cuh"

namespace qlinear {

#if __CUDA_ARCH__ >= 900
constexpr bool kHopperCode = true;
#else
constexpr bool kHopperCode = false;  // on the host too
#endif

#if __CUDA_ARCH__ >= 890
constexpr bool kFp8Code = true;
#else
constexpr bool kFp8Code = false;
#endif

// Lets the next kernel of the stream start its set-up and its weight loads now.
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until this returns, a kernel may read its weights and nothing else, and may write nothing.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// All that a CTA added by spread_evenly does: stay until the next kernel's CTAs have been placed.
// That takes about a microsecond, and no CTA with work finishes sooner.
__device__ inline void hold_place() {
  await_previous_kernel();
  __nanosleep(1000);
}

// Hardware barriers, which complete when `warps` warps have come. Barrier 0 is __syncthreads.
__device__ inline void arrive_at(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}
__device__ inline void wait_at(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

__device__ inline void prefetch_line(const void* data) { asm volatile("prefetch.global.L1 [%0];" ::"l"(data)); }

// The CTA's dynamic shared memory. Call it once, with the whole warp: without the shuffle, the compiler
// recomputes the address from a slow special register inside every loop.
__device__ inline uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return kept_uniform(memory);
}

struct Grid {
  int ctas;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  // An SM must be empty to change its split between L1 and shared memory, so a small kernel that asked for
  // L1 would keep the next GEMM from starting beside it.
  bool leaves_shared_memory = false;
};

// A kernel that starts early lands wherever the kernels before it leave room, and an SM that gets two of
// its CTAs takes twice as long. So a grid of less than one wave is padded with idle CTAs to exactly one, and
// asks for enough shared memory that no more than `residents` CTAs fit. Each SM then frees one place, and
// gets one CTA, per kernel. Clusters that leave some SMs out would double up on those, so they get one place.
inline Grid spread_evenly(Grid grid, int residents, const DeviceTraits& traits) {
  const int wave = traits.clusters[grid.cluster - 1] * grid.cluster;
  if (traits.hopper && grid.ctas <= wave) {
    grid.ctas = wave;
    const int places = wave < traits.sm_count ? 1 : residents;
    grid.shared_bytes = std::max(grid.shared_bytes, traits.shared_budget(places + 1) + 1024);
  }
  return grid;
}

template <auto kKernel, typename... Args>
void launch_kernel(const Grid& grid, int device, cudaStream_t stream, const Args&... args) {
  const DeviceTraits& traits = device_traits(device);
  require(grid.shared_bytes <= traits.shared_bytes, "this kernel needs more shared memory than the GPU has");
  static std::atomic<bool> configured[kMaxDevices];
  if (grid.shared_bytes > 0 && !configured[device]) {
    cudaFuncAttributes compiled;
    check_cuda(cudaFuncGetAttributes(&compiled, kKernel));
    const int most = traits.shared_bytes - round_up<int>(compiled.sharedSizeBytes, 1024);  // as shared_memory() aligns
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    configured[device] = true;
  }

  cudaLaunchAttribute attributes[4];
  unsigned used = 0;
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[used] = {id};
    return attributes[used++].val;
  };
  if (traits.hopper) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    if (grid.cluster > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {unsigned(grid.cluster), 1, 1};
      // By default, a large cluster that starts early can wait long for that many different SMs.
      add(cudaLaunchAttributeClusterSchedulingPolicyPreference).clusterSchedulingPolicyPreference =
          cudaClusterSchedulingPolicyLoadBalancing;
    }
    if (grid.leaves_shared_memory) add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = 100;
  }
  const cudaLaunchConfig_t config{dim3(grid.ctas), dim3(grid.threads), size_t(grid.shared_bytes),
                                  stream,          attributes,         used};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, args...));
}

}  // namespace qlinear
