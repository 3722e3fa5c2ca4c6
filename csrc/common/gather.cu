#include <algorithm>

#include "common/gather.h"
#include "common/launch.cuh"
#include "common/problem.h"

namespace qlinear {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;  // one 16-byte store

// A CTA takes whole rows, so that its scattered reads hit in L1.
__global__ void __launch_bounds__(kThreads) gather_kernel(const Gather gather, int ctas_per_row) {
  release_next_kernel();
  await_previous_kernel();
  const int first = (blockIdx.x % ctas_per_row * kThreads + threadIdx.x) * kWidth;
  for (int64_t row = blockIdx.x / ctas_per_row; row < gather.rows; row += gridDim.x / ctas_per_row) {
    const uint16_t* source = gather.x + row * gather.x_stride;
    for (int start = first; start < gather.out_columns; start += ctas_per_row * kThreads * kWidth) {
      alignas(16) uint16_t values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const unsigned column = gather.columns ? gather.columns[start + i] : start + i;
        values[i] = column < unsigned(gather.x_columns) ? source[column] : 0;
      }
      *reinterpret_cast<uint4*>(gather.out + row * gather.out_columns + start) = *reinterpret_cast<uint4*>(values);
    }
  }
}

}  // namespace

void launch_gather(const Gather& gather, int device, cudaStream_t stream) {
  const int most_ctas = device_traits(device).sm_count * 4;
  const int rows = std::min(gather.rows, most_ctas);
  // With few rows, latency matters more than L1 hits, and several CTAs share one.
  const int ctas_per_row = std::min(most_ctas / rows, ceil_div(gather.out_columns, kThreads * kWidth));
  launch_kernel<gather_kernel>({rows * ctas_per_row, kThreads}, device, stream, gather, ctas_per_row);
}

}  // namespace qlinear
