#include <algorithm>

#include "common/async_copy.cuh"
#include "common/gather.h"
#include "common/launch.cuh"
#include "common/problem.h"

namespace qlinear {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;  // one 16-byte store
constexpr int kMostStagedBytes = 64 << 10, kWantedStagedBytes = 32 << 10;

// The columns of x behind one store.
struct Sources {
  alignas(16) unsigned columns[kWidth];

  __device__ Sources(const Gather& gather, int start) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) columns[i] = start + i;
    if (gather.columns == nullptr || start >= gather.out_columns) return;
#pragma unroll
    for (int i = 0; i < kWidth; i += 4)
      *reinterpret_cast<uint4*>(columns + i) = *reinterpret_cast<const uint4*>(gather.columns + start + i);
  }
};

// A CTA takes a part of a few rows. Scattered reads are ten times as fast from shared memory as from L1, so with many
// rows it takes whole ones, and stages them.
template <bool kStaged>
__global__ void __launch_bounds__(kThreads)
    gather_kernel(const __grid_constant__ Gather gather, int rows_per_cta, Divisor parts) {
  release_next_kernel();
  int band, part;
  parts(band, part, blockIdx.x);
  const int64_t first_row = int64_t(band) * rows_per_cta;
  const int rows = min(rows_per_cta, int(gather.rows - first_row));
  int start = (part * kThreads + threadIdx.x) * kWidth;
  Sources sources(gather, start);
  await_previous_kernel();

  const uint16_t* x = gather.x + first_row * gather.x_stride;
  int64_t stride = gather.x_stride;
  if constexpr (kStaged) {
    uint16_t* const staged = reinterpret_cast<uint16_t*>(shared_memory());
    for (int row = 0; row < rows; ++row) {
      for (int column = start; column < gather.x_columns; column += kThreads * kWidth)
        copy_async(reinterpret_cast<uint8_t*>(staged + row * gather.x_columns + column), x + row * stride + column);
    }
    await_all_copies();
    __syncthreads();
    x = staged, stride = gather.x_columns;
  }

  while (start < gather.out_columns) {
    const int next_start = start + parts * kThreads * kWidth;
    const Sources next(gather, next_start);
    for (int row = 0; row < rows; ++row) {
      alignas(16) uint16_t values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        values[i] = sources.columns[i] < gather.x_columns ? x[row * stride + sources.columns[i]] : 0;
      *reinterpret_cast<uint4*>(gather.out + (first_row + row) * gather.out_columns + start) =
          *reinterpret_cast<uint4*>(values);
    }
    start = next_start, sources = next;
  }
}

}  // namespace

void launch_gather(const Gather& gather, int device, cudaStream_t stream) {
  const int sms = device_traits(device).sm_count, row_bytes = 2 * gather.x_columns;
  const bool aligned = (reinterpret_cast<uintptr_t>(gather.x) | row_bytes | 2 * gather.x_stride) % 16 == 0;
  if (aligned && gather.rows >= sms / 4 && row_bytes <= kMostStagedBytes) {
    const int rows = std::max(1, std::min(kWantedStagedBytes / row_bytes, gather.rows / (4 * sms)));
    const Grid grid{ceil_div(gather.rows, rows), kThreads, rows * row_bytes};
    launch_kernel<gather_kernel</*kStaged=*/true>>(grid, device, stream, gather, rows, Divisor(1));
  } else {
    const int parts = std::clamp(4 * sms / gather.rows, 1, ceil_div(gather.out_columns, kThreads * kWidth));
    Grid grid{gather.rows * parts, kThreads};
    grid.leaves_shared_memory = gather.rows <= sms;
    launch_kernel<gather_kernel</*kStaged=*/false>>(grid, device, stream, gather, 1, Divisor(parts));
  }
}

}  // namespace qlinear
