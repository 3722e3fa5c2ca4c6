// One warp's tensor-core instruction: sums[16 x 8] += a[16 x 16] * b[16 x 8].
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "common/codes.cuh"

namespace qlinear {

template <typename T>
__device__ inline void warp_mma(float4& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  using Op = std::conditional_t<kIsBf16<T>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
  Op::fma(sums.x, sums.y, sums.z, sums.w, a[0], a[1], a[2], a[3], b0, b1, sums.x, sums.y, sums.z, sums.w);
}

}  // namespace qlinear
