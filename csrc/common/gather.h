// Stages activations that the GEMM kernels cannot read in place: act-order, or rows off 16-byte boundaries.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace qlinear {

// out[row, j] = x[row, columns[j]], or 0 where that is no column of x. Null `columns` is the identity.
struct Gather {
  const uint16_t* x;
  int64_t x_stride;
  int x_columns;
  const int32_t* columns;
  uint16_t* out;
  int out_columns;  // a multiple of 8
  int rows;
};

void launch_gather(const Gather& gather, int device, cudaStream_t stream);

}  // namespace qlinear
