// What a GPU offers, as the launchers and the heuristic need it.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <stdexcept>
#include <string>

namespace qlinear {

constexpr int kMaxDevices = 64;
constexpr int kMaxSplits = 8;  // the largest portable cluster

struct DeviceTraits {
  int sm_count;
  int shared_bytes;  // the most that one CTA may use
  // Whether the sm_90a code is what runs. A Hopper card that compiles the sm_80 PTX instead has
  // neither wgmma nor the waits that make dependent launch safe.
  bool hopper;
  bool fp8;                              // whether that code has the e4m3 instructions, as all but the sm_80 code do
  std::array<int, kMaxSplits> clusters;  // [size - 1]: how many run at once, at one CTA per SM

  // The shared memory that lets `residents` CTAs share an SM. The driver reserves 1 KiB for each.
  int shared_budget(int residents) const { return (shared_bytes + 1024) / residents - 1024; }
};

// `device` must be current.
const DeviceTraits& device_traits(int device);

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(std::string("qlinear: ") + message);
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("qlinear: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    message += ". Update the NVIDIA driver, or reinstall qlinear with CUDA_HOME set to an older toolkit.";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Reinstall qlinear with QLINEAR_ARCHS unset, so that it is built for every supported GPU.";
  }
  throw std::runtime_error(message);
}

}  // namespace qlinear
