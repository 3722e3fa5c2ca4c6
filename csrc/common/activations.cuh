// The arithmetic of activation quantization, shared by its own kernel and the GEMM that fuses it.
// It matches qlinear/kernels/reference.py bit for bit.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "common/pairs.cuh"

namespace qlinear {

// The largest value and the negated smallest, both at least zero. A NaN anywhere makes both NaN.
template <typename T>
struct Extent {
  Pair<T> both = as_pair<T>(0);

  template <int kPieces>
  __device__ void include(const uint4 (&pieces)[kPieces]) {
    Pair<T> highs, lows;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint4& eight = pieces[i];
      const Pair<T> a = as_pair<T>(eight.x), b = as_pair<T>(eight.y), c = as_pair<T>(eight.z), d = as_pair<T>(eight.w);
      const Pair<T> high = __hmax2_nan(__hmax2_nan(a, b), __hmax2_nan(c, d));
      const Pair<T> low = __hmin2_nan(__hmin2_nan(a, b), __hmin2_nan(c, d));
      highs = i == 0 ? high : __hmax2_nan(highs, high);
      lows = i == 0 ? low : __hmin2_nan(lows, low);
    }
    lows = __hneg2(lows);
    both = __hmax2_nan(both, __hmax2_nan(first_halves(highs, lows), second_halves(highs, lows)));
  }

  // Afterwards, each aligned run of kLanes lanes holds the extent of all of them.
  template <int kLanes>
  __device__ void share(unsigned present = ~0u) {
    if constexpr (kLanes == 32) {  // floats that are not negative order as integers do, with NaN on top
      const int first = __reduce_max_sync(~0u, int(as_bits(both) << 16)),
                second = __reduce_max_sync(~0u, int(as_bits(both)));
      both = second_halves(as_pair<T>(first), as_pair<T>(second));
    } else {
#pragma unroll
      for (int distance = kLanes / 2; distance > 0; distance /= 2) {
        both = __hmax2_nan(both, as_pair<T>(__shfl_xor_sync(present, as_bits(both), distance)));
      }
    }
  }

  __device__ bool finite() const { return widen(both).x <= FLT_MAX && widen(both).y <= FLT_MAX; }

 private:
  __device__ static Pair<T> first_halves(Pair<T> a, Pair<T> b) {
    return as_pair<T>(__byte_perm(as_bits(a), as_bits(b), 0x5410));
  }
  __device__ static Pair<T> second_halves(Pair<T> a, Pair<T> b) {
    return as_pair<T>(__byte_perm(as_bits(a), as_bits(b), 0x7632));
  }
};

// 16-bit inputs often land on ties between codes, so a product with the inverse alone would round them differently
// from a division. One Newton step makes it the correctly rounded quotient.
__device__ inline float quotient(float value, float divisor, float inverse) {
  const float rough = value * inverse;
  return fmaf(fmaf(-rough, divisor, value), inverse, rough);
}

// The scale that some values share. A row that cannot be quantized gets a NaN scale, so it shows in y.
template <typename T>
struct Quantizer {
  float scale, zero, reciprocal;

  Quantizer() = default;

  // Without branches or the library's division, since at decode the next kernel waits for every instruction here.
  __device__ Quantizer(const ActivationRule& rule, Extent<T> extent, int owner = 0) {
    const float2 reach = widen(extent.both);
    const float span = rule.asymmetric ? reach.x + reach.y : fmaxf(reach.x, reach.y);
    const float levels = rule.type == DType::kE4m3 ? 448.0f : rule.asymmetric ? 255.0f : 127.0f;
    const bool fixed = rule.scope == Scope::kStatic;
    const float2 range = fixed ? reinterpret_cast<const float2*>(rule.range)[owner] : float2{};
    scale = fixed ? range.x : fmaxf(quotient(span, levels, inverse(levels)), FLT_MIN);
    if (fixed ? isnan(span) : !(span <= FLT_MAX)) scale = NAN;  // with a static scale, infinities just saturate
    reciprocal = inverse(scale);
    zero = !fixed && rule.asymmetric ? rintf(quotient(reach.y, scale, reciprocal)) - 128.0f : range.y;
  }

 private:
  // Correctly rounded, for a normal value whose inverse is normal too.
  __device__ static float inverse(float value) {
    float rough;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(value));
    return fmaf(rough, fmaf(-value, rough, 1.0f), rough);
  }
};

// Turns values into codes. With kInRange, there is no zero point and no value beyond the last code, which saves nearly
// half of the instructions.
template <typename T, DType kType, bool kInRange>
struct Encoder : Quantizer<T> {
  using Quantizer<T>::scale, Quantizer<T>::zero, Quantizer<T>::reciprocal;

  // What a Quantizer needs of the rule, in constants if it can be.
  __device__ static ActivationRule narrowed(const ActivationRule& rule) {
    return kInRange ? ActivationRule{kType, Scope::kToken} : rule;
  }

  // Eight values as 8-bit codes.
  __device__ uint2 bytes(const uint4& eight) const {
    const uint4 pairs = convert(eight, [&](float2 values) -> uint32_t {
      if constexpr (kType == DType::kE4m3) return to_e4m3(values);
      else return __byte_perm(as_bits(to_int8(values.x)), as_bits(to_int8(values.y)), 0x40);
    });
    return {__byte_perm(pairs.x, pairs.y, 0x5410), __byte_perm(pairs.z, pairs.w, 0x5410)};
  }

  // Eight values as codes less the zero point, in a 16-bit float type.
  template <typename Wide>
  __device__ uint4 wide(const uint4& eight) const {
    return convert(eight, [&](float2 values) {
      if constexpr (kType == DType::kE4m3) {
        const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(to_e4m3(values), __NV_E4M3);
        return kIsBf16<Wide> ? as_bits(round_pair<Wide>(widen(halves).x, widen(halves).y)) : as_bits(halves);
      } else {
        const float center = kInRange ? kWhole : kWhole + zero;
        return as_bits(round_pair<Wide>(to_int8(values.x) - center, to_int8(values.y) - center));
      }
    });
  }

 private:
  template <typename Encode>
  __device__ uint4 convert(const uint4& eight, Encode encode) const {
    return {encode(divide(eight.x)), encode(divide(eight.y)), encode(divide(eight.z)), encode(divide(eight.w))};
  }

  __device__ float2 divide(uint32_t pair) const {
    const auto scaled = [&](float value) {  // Newton's step would turn an infinity into NaN
      return !kInRange && fabsf(value * reciprocal) > 1024.0f ? value * reciprocal : quotient(value, scale, reciprocal);
    };
    return {scaled(widen(as_pair<T>(pair)).x), scaled(widen(as_pair<T>(pair)).y)};
  }

  // The code plus kWhole. That sum rounds to an integer, which it holds in its low bits, on a faster pipe than rintf's.
  static constexpr float kWhole = 0x1.8p23f;
  __device__ float to_int8(float value) const {
    return (kInRange ? value : fminf(fmaxf(value + zero, -128.0f), 127.0f)) + kWhole;
  }

  // The sm_80 code never quantizes to e4m3: there, those schemes run weight-only.
  __device__ static __nv_fp8x2_storage_t to_e4m3(float2 values) {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
#else
    __trap();
    return 0;
#endif
  }
};

// Calls `use` with a blank Encoder of the type for `rule`.
#pragma nv_exec_check_disable
template <typename T, typename Use>
__host__ __device__ inline void with_encoder(const ActivationRule& rule, Use use) {
  const bool in_range = rule.scope != Scope::kStatic && !rule.asymmetric;
  if (rule.type == DType::kE4m3) {
    if (in_range) use(Encoder<T, DType::kE4m3, true>{});
    else use(Encoder<T, DType::kE4m3, false>{});
  } else {
    if (in_range) use(Encoder<T, DType::kInt8, true>{});
    else use(Encoder<T, DType::kInt8, false>{});
  }
}

}  // namespace qlinear
