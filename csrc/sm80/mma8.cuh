// The lockstep kernels on the 8-bit tensor cores: int8 from Ampere on, and e4m3 from Ada on. The codes go in unscaled,
// so no weight is rounded.
#pragma once

#include "common/int4_bytes.cuh"
#include "sm80/lockstep.cuh"

namespace qlinear::lockstep {

// The sums of a step, or of a part of one.
template <typename X, int kPieces>
__device__ inline float4 run_sums(const Fragment (&a)[2 * kPieces], const uint4 (&b)[kPieces]) {
  if constexpr (std::is_same_v<X, e4m3>) {
    float4 sums = {};
    multiply_run<X>(sums, a, b);
    return sums;
  } else {
    // Ampere converts an integer at a quarter of the rate at which it subtracts. So these, which stay within 2^21, are
    // counted in the low bits of a float.
    constexpr uint32_t kOrigin = 0x4b400000;
    uint4 sums = {kOrigin, kOrigin, kOrigin, kOrigin};
    multiply_run<X>(sums, a, b);
    const auto value = [](uint32_t sum) { return __uint_as_float(sum) - __uint_as_float(kOrigin); };
    return {value(sums.x), value(sums.y), value(sums.z), value(sums.w)};
  }
}

// W4A8. Each group's sums are scaled into a second, fp32 set.
template <typename T, typename X_, Zeros kZeros, int kGroups>
struct Int4Strip {
  using Element = T;
  using X = X_;
  using Codes = Int4;
  using Sums = float4;
  using Converter = Int4To<X, kZeros == Zeros::kNarrow>;
  static constexpr int kRuns = kGroups, kPieces = 2 / kGroups;
  static constexpr bool kScalesTokens = false;

  float2 scales;

  Int4Strip() = default;
  __device__ explicit Int4Strip(const Place&) {}

  __device__ void convert(Fragment (&a)[2 * kPieces], const Int4& codes, const Records& records, int run) {
    const Converter converter(kZeros == Zeros::kNone ? 0 : records.reader.zeros(records.of_group(run)));
    scales = records.reader.scales(records.of_group(run));
#pragma unroll
    for (int i = 0; i < 8 * kPieces; ++i) a[i / 4][i % 4] = converter(codes.words[4 * kPieces * run + i / 2], i % 2);
  }

  __device__ void multiply(float4& sums, const Fragment (&a)[2 * kPieces], const uint4 (&b)[kPieces], float2) const {
    accumulate(sums, run_sums<X>(a, b), scales);
  }

  template <int kOctets>
  __device__ void write(const float4 (&sums)[kOctets], const Place& place) const {
    place.write<T>(sums, {1 / Converter::kUnit, 1 / Converter::kUnit});
  }
};

// When W8A8 applies its scales. Only int8's sums are exact enough to wait for the end of K.
enum class Scaling { kEveryStep, kAtEnd };
constexpr int kMostUnscaledSteps = 1023;  // of which each adds up to 2^21

template <typename T, typename Codes_, Scaling kScaling>
struct PlainStrip {
  using Element = T;
  using X = TensorCoreType<Codes_>;
  using Codes = Codes_;
  static constexpr int kRuns = 1;
  static constexpr bool kScalesTokens = kScaling == Scaling::kEveryStep;
  using Sums = std::conditional_t<kScalesTokens, float4, uint4>;

  float2 scales;

  PlainStrip() = default;
  __device__ explicit PlainStrip(const Place&) {}

  __device__ void convert(Fragment (&a)[4], const Codes& codes, const Records& records, int) {
    scales = records.plain_scales();
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = codes.word(i / 2, i % 2);
  }

  __device__ void multiply(Sums& sums, const Fragment (&a)[4], const uint4 (&b)[2], float2 token_scales) const {
    if constexpr (kScalesTokens) {
      float4 partial = run_sums<X>(a, b);
      scale_tokens(partial, token_scales);
      accumulate(sums, partial, scales);
    } else {
      multiply_run<X>(sums, a, b);
    }
  }

  template <int kOctets>
  __device__ void write(const Sums (&sums)[kOctets], const Place& place) const {
    const Problem& problem = place.problem;
    const auto of_tokens = [&](const float* values, int octet) {
      const int token = place.tile.token + 8 * octet + place.lane % 4 * 2;
      return float2{values[min(token, problem.m - 1)], values[min(token + 1, problem.m - 1)]};
    };
    float4 scaled[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const Sums& four = sums[octet];
      if constexpr (kScalesTokens) {
        scaled[octet] = four;
      } else {
        scaled[octet] = {int(four.x) * scales.x, int(four.y) * scales.x, int(four.z) * scales.y,
                         int(four.w) * scales.y};
        scale_tokens(scaled[octet], of_tokens(problem.x.scales.data, octet));
      }
    }
    if (std::is_same_v<X, int8_t> && problem.token_offsets != nullptr) {
      const auto weight_sum = [&](int i) {
        return problem.weight_sums[min(place.stored_channel() + i, problem.plain.rows - 1)];
      };
      const float2 factors = {-weight_sum(0), -weight_sum(1)};
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float2 offsets = of_tokens(problem.token_offsets, octet);
        accumulate(scaled[octet], {offsets.x, offsets.y, offsets.x, offsets.y}, factors);
      }
    }
    place.write<T, /*kHasTokenScales=*/true>(scaled, {1.0f, 1.0f});
  }
};

template <typename T, typename X, int kChannels, int kTokens, int kWarps>
void launch_int4(const Problem& problem, const Launch& launch) {
  const TiledWeight& weight = problem.tiled;
  if constexpr (kTokens <= 64) {  // more would spill
    if (weight.groups_per_step == 2)
      return launch_strips<Int4Strip<T, X, Zeros::kNarrow, 2>, kChannels, kTokens, kWarps>(problem, launch);
  }
  require(weight.groups_per_step == 1, "this mma8 kernel cannot take groups of this size");
  if (weight.zero_type == DType::kNone)
    launch_strips<Int4Strip<T, X, Zeros::kNone, 1>, kChannels, kTokens, kWarps>(problem, launch);
  else launch_strips<Int4Strip<T, X, Zeros::kNarrow, 1>, kChannels, kTokens, kWarps>(problem, launch);
}

template <typename T, typename Codes, int... kSizes>
void launch_mma8(const Problem& problem, const Launch& launch) {
  if constexpr (Codes::kTiled) {
    require_byte_operands(problem);
    if (problem.x.type == DType::kE4m3) launch_int4<T, e4m3, kSizes...>(problem, launch);
    else launch_int4<T, int8_t, kSizes...>(problem, launch);
  } else {
    if constexpr (std::is_same_v<Codes, PlainInt8>) {
      if (problem.plain.scales.step_stride == 0 && problem.rule.scope != Scope::kGroup &&
          problem.steps <= kMostUnscaledSteps)
        return launch_strips<PlainStrip<T, Codes, Scaling::kAtEnd>, kSizes...>(problem, launch);
    }
    launch_strips<PlainStrip<T, Codes, Scaling::kEveryStep>, kSizes...>(problem, launch);
  }
}

template <typename T, typename Codes, int... kSizes>
constexpr Entry mma8() {
  return {launch_mma8<T, Codes, kSizes...>, Codes::kTiled ? Form::kShuffled : Form::kBytes};
}

}  // namespace qlinear::lockstep
