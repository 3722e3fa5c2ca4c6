// One wgmma of 64 rows by 8 * kOctets columns by 32 bytes of K. B is in shared memory; A is there or in registers.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "common/mma.cuh"
#include "sm90/tma.cuh"

namespace qlinear::hopper {

// Names a K-major tile with the 128-byte swizzle, as TMA writes it. Adding bytes / 16 moves the start,
// which is cheapest before the address is widened.
__device__ inline uint64_t describe_tile(const uint8_t* shared, uint32_t sixteens) {
  constexpr uint64_t kSwizzle128 = uint64_t(1) << 62;
  constexpr uint64_t kOctetStride = uint64_t(8 * kSwizzleBytes / 16) << 32;
  return kSwizzle128 | kOctetStride | ((cute::cast_smem_ptr_to_uint(shared) & 0x3ffff) / 16 + sixteens);
}

template <typename Op, typename Sum, size_t... kIndex, typename... Operands>
__device__ inline void expand_mma(Sum* sums, bool accumulate, std::index_sequence<kIndex...>, Operands... operands) {
  static_assert(sizeof(typename Op::CRegisters) == sizeof...(kIndex) * 4, "CuTe has no wgmma of this width");
  Op::fma(operands..., sums[kIndex]..., cute::SM90::GMMA::ScaleOut(accumulate));
}

// `a` is a Fragment or a tile's descriptor. `sums` holds float4, or uint4 for int8.
template <typename T, typename Four, int kOctets, typename A>
__device__ inline void mma(Four (&sums)[kOctets], const A& a, uint64_t b, bool accumulate = true) {
  using X =
      std::conditional_t<kIsBf16<T>, cute::bfloat16_t, std::conditional_t<std::is_same_v<T, fp16>, cute::half_t, T>>;
  using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;
  using Shape = cute::Shape<cute::_64, cute::Int<8 * kOctets>, cute::Int<32 / sizeof(T)>>;
  auto* const flat = reinterpret_cast<decltype(Four::x)*>(sums);
  const auto indices = std::make_index_sequence<4 * kOctets>();
  if constexpr (std::is_array_v<A>) {
    expand_mma<decltype(cute::SM90::GMMA::rs_op_selector<X, X, Sum, Shape>())>(flat, accumulate, indices, a[0], a[1],
                                                                               a[2], a[3], b);
  } else {
    expand_mma<decltype(cute::SM90::GMMA::ss_op_selector<X, X, Sum, Shape>())>(flat, accumulate, indices, a, b);
  }
}

// Keeps the compiler from moving ordinary uses of these registers across this point, into the asynchronous stretch.
template <typename Element, int kCount>
__device__ inline void fence_registers(Element (&array)[kCount]) {
  using Word = std::conditional_t<std::is_same_v<Element, float4>, float, uint32_t>;
#pragma unroll
  for (int i = 0; i < sizeof(array) / 4; ++i) cute::warpgroup_fence_operand(reinterpret_cast<Word*>(array)[i]);
}

// One step's sums on the 8-bit tensor cores. The e4m3 ones keep only about 14 bits, so they must move into
// true fp32 sums this often or they drift; that is also where scales can change.
template <typename X, int kOctets>
struct StepSums {
  std::conditional_t<std::is_same_v<X, int8_t>, uint4, float4> values[kOctets];

  __device__ float4 operator[](int octet) const { return as_floats(values[octet]); }
};

}  // namespace qlinear::hopper
