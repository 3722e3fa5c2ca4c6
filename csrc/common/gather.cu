#include <algorithm>

#include "common/gather.h"
#include "common/launch.cuh"
#include "common/sources.cuh"

namespace qlinear {
namespace {

constexpr int kThreads = 256, kPartColumns = kThreads * Sources::kCount;
constexpr int kWantedStagedColumns = 16 << 10;

struct Gather {
  Operand x;
  ColumnOrder order;
  uint16_t* out;
  int rows_per_cta;
  Divisor parts;  // of a row
};

// A CTA takes a part of a row, or stages a few whole ones.
template <bool kStaged>
__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Gather gather) {
  release_next_kernel();
  int band, part;
  gather.parts(band, part, blockIdx.x);
  const int64_t first_row = int64_t(band) * gather.rows_per_cta;
  const int rows = min(gather.rows_per_cta, int(gather.x.rows - first_row)), width = gather.x.columns;
  int start = part * kPartColumns + threadIdx.x * Sources::kCount;
  Sources sources(gather.order, start);
  await_previous_kernel();

  int64_t stride = gather.x.stride;
  const uint16_t* x = static_cast<const uint16_t*>(gather.x.data) + first_row * stride;
  if constexpr (kStaged) {
    uint16_t* const staged = reinterpret_cast<uint16_t*>(shared_memory());
    for (int row = 0; row < rows; ++row) stage_row(staged + row * width, x + row * stride, width);
    await_all_copies();
    __syncthreads();
    x = staged, stride = width;
  }

  while (start < gather.order.columns) {
    const int next_start = start + gather.parts * kPartColumns;
    const Sources next(gather.order, next_start);
    for (int row = 0; row < rows; ++row) {
      *reinterpret_cast<uint4*>(gather.out + (first_row + row) * gather.order.columns + start) =
          sources.pick(x + row * stride, width);
    }
    start = next_start, sources = next;
  }
}

}  // namespace

void launch_gather(const Operand& x, const ColumnOrder& order, void* out, int device, cudaStream_t stream) {
  const int sms = device_traits(device).sm_count, row_bytes = 2 * x.columns;
  const bool aligned = (reinterpret_cast<uintptr_t>(x.data) | row_bytes | 2 * x.stride) % 16 == 0;
  const bool stages = aligned && x.rows >= sms / 4 && x.columns <= kMostStagedColumns;
  const int rows = stages ? std::max(1, std::min(kWantedStagedColumns / x.columns, x.rows / (4 * sms))) : 1;
  const int parts = stages ? 1 : std::clamp(4 * sms / x.rows, 1, ceil_div(order.columns, kPartColumns));
  const Gather gather{x, order, static_cast<uint16_t*>(out), rows, Divisor(parts)};
  Grid grid{ceil_div(x.rows, rows) * parts, kThreads, stages ? rows * row_bytes : 0};
  grid.leaves_shared_memory = !stages && x.rows <= sms;
  if (stages) launch_kernel<gather_kernel</*kStaged=*/true>>(grid, device, stream, gather);
  else launch_kernel<gather_kernel</*kStaged=*/false>>(grid, device, stream, gather);
}

}  // namespace qlinear
