// Reads x in another order of columns, for the kernels that run before a GEMM.
#pragma once

#include "common/async_copy.cuh"
#include "common/problem.h"

namespace qlinear {

// The columns of x behind eight adjacent ones of the weight. An order is constant, so read it before the wait.
struct Sources {
  static constexpr int kCount = 8;  // 16 bytes of x

  alignas(16) unsigned columns[kCount];

  Sources() = default;

  // An order without sources is x's own.
  __device__ Sources(const ColumnOrder& order, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) columns[i] = first + i;
    if (order.sources == nullptr || first >= order.columns) return;
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      *reinterpret_cast<uint4*>(columns + i) = *reinterpret_cast<const uint4*>(order.sources + first + i);
  }

  // Zeros for the columns that a row of this width lacks.
  __device__ uint4 pick(const uint16_t* row, unsigned width) const {
    alignas(16) uint16_t values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = columns[i] < width ? row[columns[i]] : 0;
    return *reinterpret_cast<uint4*>(values);
  }
};

// Scattered reads are ten times as fast from shared memory as from L1, so a CTA that takes whole rows stages them.
constexpr int kMostStagedColumns = 32 << 10;

// The whole CTA calls this, then await_all_copies, and synchronizes.
__device__ inline void stage_row(uint16_t* staged, const uint16_t* row, int width) {
  for (int column = threadIdx.x * Sources::kCount; column < width; column += blockDim.x * Sources::kCount)
    copy_async(reinterpret_cast<uint8_t*>(staged + column), row + column);
}

}  // namespace qlinear
