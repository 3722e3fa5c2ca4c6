// Writes some of a weight's rows out as 16-bit floats, for a library's product.
#pragma once

#include "common/problem.h"

namespace qlinear {

// out[strips * 16][problem.steps * 128], of x's type, from `first_strip` on. Each weight is rounded once.
void launch_expand(const Problem& problem, DType weight_type, int first_strip, int strips, void* out, int device,
                   cudaStream_t stream);

}  // namespace qlinear
