// Two 16-bit floats in one register: the unit of tensor-core operands and of the output.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/problem.h"

namespace qlinear {

using bf16 = __nv_bfloat16;
using fp16 = __half;

template <typename T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

template <typename T>
constexpr DType kDTypeOf = kIsBf16<T> ? DType::kBFloat16 : DType::kFloat16;

template <typename T>
using Pair = std::conditional_t<kIsBf16<T>, __nv_bfloat162, __half2>;

template <typename T>
__device__ inline Pair<T> as_pair(uint32_t bits) {
  return reinterpret_cast<const Pair<T>&>(bits);
}

template <typename P>
__device__ inline uint32_t as_bits(P pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <typename T>
__device__ inline Pair<T> round_pair(float low, float high) {
  if constexpr (kIsBf16<T>) return __floats2bfloat162_rn(low, high);
  else return __floats2half2_rn(low, high);
}

__device__ inline float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ inline float2 widen(__nv_bfloat162 pair) {
  return {__uint_as_float(as_bits(pair) << 16), __uint_as_float(as_bits(pair) & 0xffff0000u)};
}

// One half of `pair`, twice. The compiler folds this into the instruction that uses it.
__device__ inline __half2 broadcast(__half2 pair, int half) { return half ? __high2half2(pair) : __low2half2(pair); }
__device__ inline __nv_bfloat162 broadcast(__nv_bfloat162 pair, int half) {
  return half ? __high2bfloat162(pair) : __low2bfloat162(pair);
}

__device__ inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// Elements 2 * index and 2 * index + 1 of an array whose float type is known only at run time.
__device__ inline float2 load_float_pair(const uint8_t* array, DType type, int index) {
  if (type == DType::kFloat32) return reinterpret_cast<const float2*>(array)[index];
  const uint32_t bits = reinterpret_cast<const uint32_t*>(array)[index];
  return type == DType::kBFloat16 ? widen(as_pair<bf16>(bits)) : widen(as_pair<fp16>(bits));
}

}  // namespace qlinear
