// The arithmetic between the two multiplications. Comparisons are written so that a NaN comes through.
#pragma once

#include "experts/steps.h"

namespace qlinear {

// Leaves the results in `values`.
template <int kCount>
__device__ inline void apply_gate(const Gate& gate, float (&values)[kCount], const float (&ups)[kCount]) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = function(values[i] > gate.limit ? gate.limit : values[i]);
  };
  const auto times_sigmoid = [](float x, float slope) { return __fdividef(x, 1.0f + __expf(-slope * x)); };
  if (gate.activation == Activation::kSilu) each([&](float x) { return times_sigmoid(x, gate.alpha); });
  else if (gate.activation == Activation::kRelu2) each([](float x) { return x < 0.0f ? 0.0f : x * x; });
  else if (gate.activation == Activation::kGelu) each([](float x) { return 0.5f * x * erfcf(-0.70710678f * x); });
  else each([&](float x) { return times_sigmoid(x, 1.59576912f * (1.0f + 0.044715f * x * x)); });
  if (gate.up_column == 0) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] *= (fabsf(ups[i]) > gate.limit ? copysignf(gate.limit, ups[i]) : ups[i]) + gate.offset;
}

}  // namespace qlinear
