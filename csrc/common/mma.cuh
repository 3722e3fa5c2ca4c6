// One warp's tensor-core instruction: sums[16 x 8] += a[16 x 32 bytes] * b[32 bytes x 8].
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "common/codes.cuh"

namespace qlinear {

using e4m3 = cute::float_e4m3_t;

template <typename PlainCodes>
using TensorCoreType = std::conditional_t<std::is_same_v<PlainCodes, PlainE4m3>, e4m3, int8_t>;

__device__ inline float4 as_floats(const float4& sums) { return sums; }
__device__ inline float4 as_floats(const uint4& sums) {
  return {float(int(sums.x)), float(int(sums.y)), float(int(sums.z)), float(int(sums.w))};
}

// `sums` is a float4, or a uint4 for int8.
template <typename T, typename Four>
__device__ inline void warp_mma(Four& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, e4m3>) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
        " {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    using Wide =
        std::conditional_t<kIsBf16<T>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
    using Op = std::conditional_t<std::is_same_v<T, int8_t>, cute::SM80_16x8x32_S32S8S8S32_TN, Wide>;
    Op::fma(sums.x, sums.y, sums.z, sums.w, a[0], a[1], a[2], a[3], b0, b1, sums.x, sums.y, sums.z, sums.w);
  }
}

}  // namespace qlinear
