// Ways to turn codes into scaled 16-bit weights, cheapest first. Each rounds a weight once, from the scale as it is
// stored.
//
// A dequantizer is built for a lane's two channels, told each new group, and then converts slices.
// It works on weights times a power of two that keeps them in range; output_factors() undoes that.
#pragma once

#include "common/fp4.cuh"
#include "common/records.cuh"

namespace qlinear {

// bf16 activations and scales, no zero points: 9 instructions a slice of int4.
// The codes, read as subnormals, take offset and scale in one multiply-add. That is exact only because
// the offset, a power of two times the scale, needs no more bits than the scale.
template <typename Codes_>
struct FoldedScale {
  using Element = bf16;
  using Codes = Codes_;

  Pair<bf16> gains, scales, offsets;

  __device__ static int gain_exponent(int exponent) { return min(127, 130 - exponent); }

  __device__ explicit FoldedScale(char2 exponents) {
    gains = round_pair<bf16>(power_of_two(gain_exponent(exponents.x)),
                             power_of_two(gain_exponent(exponents.y) - Codes::kSecondShift));
  }
  __device__ static float2 output_factors(char2 exponents) {
    return {power_of_two(min(127, 133 - gain_exponent(exponents.x))),
            power_of_two(min(127, 133 - gain_exponent(exponents.y)))};
  }
  __device__ void start_group(const uint8_t* record, const RecordReader& reader) {
    scales = __hmul2(reader.native_scales<bf16>(record), gains);
    constexpr uint32_t kMinusBias = 0x80008000u | Codes::kBias << Codes::kSecondShift << 16 | Codes::kBias;
    offsets = __hmul2(scales, as_pair<bf16>(kMinusBias));
  }
  __device__ uint32_t operator()(const Codes& codes, int slice, int i) const {
    return as_bits(__hfma2(as_pair<bf16>(codes.select(slice, i)), broadcast(scales, i % 2), broadcast(offsets, i % 2)));
  }
};

// What the other dequantizers share: fp32 scales, lifted so that fp16 weights neither overflow nor go subnormal.
template <typename T, typename Codes_>
struct RangedScale {
  using Element = T;
  using Codes = Codes_;
  static constexpr float kUnit = Centering<T, Codes>::kUnit;

  float2 gains;

  __device__ static int gain_exponent(int exponent) { return kIsBf16<T> ? 0 : 15 - exponent; }

  __device__ explicit RangedScale(char2 exponents)
      : gains{power_of_two(gain_exponent(exponents.x)), power_of_two(gain_exponent(exponents.y))} {}
  __device__ static float2 output_factors(char2 exponents) {
    return {power_of_two(-gain_exponent(exponents.x)) / kUnit, power_of_two(-gain_exponent(exponents.y)) / kUnit};
  }
  __device__ float2 lifted(float2 scales) const { return {scales.x * gains.x, scales.y * gains.y}; }
};

// Scales of the activations' type, integer zero points or none: 13 instructions a slice of int4.
template <typename T, typename Codes>
struct NativeScale : RangedScale<T, Codes> {
  using RangedScale<T, Codes>::RangedScale;

  Centering<T, Codes> centering;
  Pair<T> scales;

  __device__ void start_group(const uint8_t* record, const RecordReader& reader) {
    scales = reader.native_scales<T>(record);
    if constexpr (!kIsBf16<T>) {
      const float2 exact = this->lifted(widen(scales));
      scales = round_pair<T>(exact.x, exact.y);
    }
    centering = Centering<T, Codes>(reader.zeros(record));
  }
  __device__ uint32_t operator()(const Codes& codes, int slice, int i) const {
    return as_bits(__hmul2(centering(codes, slice, i), broadcast(scales, i % 2)));
  }
};

// Scales of any other type, integer zero points or none: 17 instructions a slice of int4.
// A scale is split into two 16-bit terms, and the multiply-add rounds only their combined product.
template <typename T, typename Codes>
struct SplitScale : RangedScale<T, Codes> {
  using RangedScale<T, Codes>::RangedScale;

  Centering<T, Codes> centering;
  Pair<T> heads, tails;

  __device__ void start_group(const uint8_t* record, const RecordReader& reader) {
    const float2 exact = this->lifted(reader.scales(record));
    heads = round_pair<T>(exact.x, exact.y);
    tails = round_pair<T>(exact.x - widen(heads).x, exact.y - widen(heads).y);
    centering = Centering<T, Codes>(reader.zeros(record));
  }
  __device__ uint32_t operator()(const Codes& codes, int slice, int i) const {
    const Pair<T> centered = centering(codes, slice, i);
    return as_bits(__hfma2(centered, broadcast(heads, i % 2), __hmul2_rn(centered, broadcast(tails, i % 2))));
  }
};

// Float zero points: 37 instructions a slice of int4, since code - zero is exact only in fp32.
template <typename T, typename Codes>
struct FloatZero : RangedScale<T, Codes> {
  using RangedScale<T, Codes>::RangedScale;

  float2 scales, zeros;

  __device__ void start_group(const uint8_t* record, const RecordReader& reader) {
    scales = this->lifted(reader.scales(record));
    zeros = reader.float_zeros(record);
    zeros = {zeros.x * this->kUnit, zeros.y * this->kUnit};
  }
  __device__ uint32_t operator()(const Codes& codes, int slice, int i) const {
    const float2 centered = widen(Centering<T, Codes>()(codes, slice, i));
    const float scale = i % 2 ? scales.y : scales.x, zero = i % 2 ? zeros.y : zeros.x;
    return as_bits(round_pair<T>((centered.x - zero) * scale, (centered.y - zero) * scale));
  }
};

// FP4, whose products need no rounding: 15 instructions a slice in bf16, and a few for each group.
template <typename T, typename Codes_>
struct ExactScale : Fp4Scaling<T, Codes_> {
  using Element = T;
  using Codes = Codes_;

  __device__ explicit ExactScale(float2) {}
  __device__ static float2 output_factors(float2 stored) {
    return {ExactScale::output_factor(stored.x), ExactScale::output_factor(stored.y)};
  }
  __device__ void start_group(const uint8_t* record, const RecordReader& reader) {
    this->record = reader.fp4_scales(record);
  }
};

// Calls `use` with a null pointer to the cheapest dequantizer that takes this weight.
template <typename T, typename Codes, typename Use>
void with_dequantizer(const TiledWeight& weight, Use use) {
  if constexpr (kIsFp4<Codes>) {
    use(static_cast<ExactScale<T, Codes>*>(nullptr));
  } else {
    if constexpr (std::is_same_v<Codes, Int4>) {
      if (is_float(weight.zero_type)) return use(static_cast<FloatZero<T, Codes>*>(nullptr));
    }
    if (weight.scale_type != kDTypeOf<T>) return use(static_cast<SplitScale<T, Codes>*>(nullptr));
    if constexpr (kIsBf16<T>) {
      if (weight.zero_type == DType::kNone) return use(static_cast<FoldedScale<Codes>*>(nullptr));
    }
    use(static_cast<NativeScale<T, Codes>*>(nullptr));
  }
}

}  // namespace qlinear
