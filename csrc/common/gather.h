// Stages activations that the GEMM kernels cannot read in place: act-order, or rows off 16-byte boundaries.
#pragma once

#include "common/problem.h"

namespace qlinear {

// Writes the rows of x to `out` in `order`.
void launch_gather(const Operand& x, const ColumnOrder& order, void* out, int device, cudaStream_t stream);

}  // namespace qlinear
