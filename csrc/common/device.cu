#include <mutex>

#include "common/device.h"

namespace qlinear {
namespace {

__global__ void probe() {}

int count_clusters(int size, int shared_bytes) {
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(size), 1, 1};
  const cudaLaunchConfig_t config{dim3(size), dim3(32), size_t(shared_bytes), nullptr, &cluster, 1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, probe, &config));
  return count;
}

DeviceTraits query(int device) {
  DeviceTraits traits{};
  check_cuda(cudaDeviceGetAttribute(&traits.sm_count, cudaDevAttrMultiProcessorCount, device));
  check_cuda(cudaDeviceGetAttribute(&traits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe));
  traits.hopper = attributes.ptxVersion == 90;
  traits.fp8 = attributes.ptxVersion >= 89;
  traits.clusters[0] = traits.sm_count;
  if (traits.hopper) {
    // A cluster lives inside one GPC, and GPC sizes differ from chip to chip, so only the driver knows.
    check_cuda(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, traits.shared_bytes));
    for (int size = 2; size <= kMaxSplits; ++size)
      traits.clusters[size - 1] = count_clusters(size, traits.shared_bytes);
  }
  return traits;
}

}  // namespace

const DeviceTraits& device_traits(int device) {
  static DeviceTraits traits[kMaxDevices];
  static std::once_flag queried[kMaxDevices];
  require(device >= 0 && device < kMaxDevices, "device index out of range");
  std::call_once(queried[device], [&] { traits[device] = query(device); });
  return traits[device];
}

}  // namespace qlinear
