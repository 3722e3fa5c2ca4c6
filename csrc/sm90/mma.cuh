// One wgmma of 64 channels by 8 * kOctets tokens by 16 columns: A from registers, B from shared memory.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/int4.cuh"
#include "sm90/tma.cuh"

namespace qlinear::wgmma {

// Names a K-major tile with the 128-byte swizzle, as TMA writes it. Adding bytes / 16 moves the start.
__device__ inline uint64_t describe_tile(const uint8_t* shared) {
  constexpr uint64_t kSwizzle128 = uint64_t(1) << 62;
  constexpr uint64_t kOctetStride = uint64_t(8 * kSwizzleBytes / 16) << 32;
  return kSwizzle128 | kOctetStride | (cute::cast_smem_ptr_to_uint(shared) & 0x3ffff) / 16;
}

template <typename Op, size_t... kIndex>
__device__ inline void expand_mma(float* sums, const Fragment& a, uint64_t b, std::index_sequence<kIndex...>) {
  Op::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]...);
}

template <typename T, int kOctets>
__device__ inline void mma(float4 (&sums)[kOctets], const Fragment& a, uint64_t b) {
  using Element = std::conditional_t<kIsBf16<T>, cute::bfloat16_t, cute::half_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<8 * kOctets>, cute::_16>;
  using Op = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  static_assert(sizeof(typename Op::CRegisters) == sizeof(sums), "CuTe has no wgmma of this width");
  expand_mma<Op>(reinterpret_cast<float*>(sums), a, b, std::make_index_sequence<4 * kOctets>());
}

// Keeps the compiler from moving ordinary uses of the sums across this point, into the asynchronous stretch.
template <int kOctets>
__device__ inline void fence_sums(float4 (&sums)[kOctets]) {
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) cute::warpgroup_fence_operand(reinterpret_cast<float*>(sums)[i]);
}

}  // namespace qlinear::wgmma
