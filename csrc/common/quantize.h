// Quantizes activations, for the kernels that do not do so themselves.
#pragma once

#include "common/problem.h"

namespace qlinear {

// Bytes of scratch memory that quantize_activations needs for this problem.
int64_t quantize_scratch_bytes(const Problem& problem, Form form);

// Whether there is one that can follow problem.order. With many rows, it must be able to stage one.
bool quantizer_gathers(const Problem& problem, Form form, const DeviceTraits& traits);

// Replaces problem.x with its quantized form in `scratch`, and sets problem.token_offsets where that has zero points.
void quantize_activations(Problem& problem, Form form, uint8_t* scratch, int device, cudaStream_t stream);

}  // namespace qlinear
