// The lockstep kernels on the 16-bit tensor cores. 8-bit activations come as 16-bit floats, which hold their codes
// exactly.
#pragma once

#include "common/dequantize.cuh"
#include "sm80/lockstep.cuh"

namespace qlinear::lockstep {

// Tiled weights are scaled as they are converted, so one set of sums serves all of K.
template <typename Dequantizer>
struct ScaledStrip {
  using Element = typename Dequantizer::Element;
  using X = Element;
  using Codes = typename Dequantizer::Codes;
  using Sums = float4;
  using Channels = std::conditional_t<kIsFp4<Codes>, float2, char2>;
  static constexpr int kRuns = 2;
  static constexpr bool kScalesTokens = false;

  // For these, a branch would cost more than starting the same group again.
  static constexpr bool kAlwaysStarts =
      std::is_same_v<Dequantizer, FoldedScale<Codes>> || std::is_same_v<Dequantizer, NativeScale<X, Codes>>;

  Dequantizer dequantize{Channels{}};

  ScaledStrip() = default;
  __device__ explicit ScaledStrip(const Place& place) : dequantize(channels(place)) {}

  __device__ void convert(Fragment (&a)[4], const Codes& codes, const Records& records, int run) {
    unsigned groups = records.weight.groups_per_step;
    if constexpr (kIsFp4<Codes>) groups = Codes::kRecords;
#pragma unroll
    for (int slice = 4 * run; slice < 4 * run + 4; ++slice) {
      if (slice % 2 == 0 && (kAlwaysStarts || slice == 0 || groups > (slice == 4 ? 1 : 2)))
        dequantize.start_group(records.of_group(slice * groups / kSlices), records.reader);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[slice % 4][i] = dequantize(codes, slice, i);
    }
  }

  __device__ void multiply(float4& sums, const Fragment (&a)[4], const uint4 (&b)[2], float2) const {
    multiply_run<X>(sums, a, b);
  }

  template <int kOctets>
  __device__ void write(const float4 (&sums)[kOctets], const Place& place) const {
    place.write<Element>(sums, Dequantizer::output_factors(channels(place)));
  }

  __device__ static Channels channels(const Place& place) {
    return static_cast<const Channels*>(place.problem.tiled.channels)[place.stored_channel() / 2];
  }
};

// Weight-only FP8. The codes go in unscaled, and each half step's sums are scaled into a second set.
template <typename T>
struct WidenedStrip {
  using Element = T;
  using X = T;
  using Codes = PlainE4m3;
  using Sums = float4;
  static constexpr int kRuns = 2;
  static constexpr bool kScalesTokens = false;

  float2 scales;

  WidenedStrip() = default;
  __device__ explicit WidenedStrip(const Place&) {}

  __device__ void convert(Fragment (&a)[4], const Codes& codes, const Records& records, int run) {
    if (run == 0) scales = records.plain_scales();
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = as_bits(Centering<T, Codes>()(codes, 4 * run + i / 4, i % 4));
  }

  __device__ void multiply(float4& sums, const Fragment (&a)[4], const uint4 (&b)[2], float2) const {
    float4 partial = {};
    multiply_run<X>(partial, a, b);
    accumulate(sums, partial, scales);
  }

  template <int kOctets>
  __device__ void write(const float4 (&sums)[kOctets], const Place& place) const {
    place.write<T>(sums, {1.0f, 1.0f});
  }
};

template <typename T, typename Codes, int... kSizes>
void launch_mma16(const Problem& problem, const Launch& launch) {
  with_dequantizer<T, Codes>(problem.tiled, [&](auto* kind) {
    launch_strips<ScaledStrip<std::remove_pointer_t<decltype(kind)>>, kSizes...>(problem, launch);
  });
}

template <typename T, typename Codes, int... kSizes>
constexpr Entry mma16() {
  return {launch_mma16<T, Codes, kSizes...>, Form::kWide};
}

template <typename T, typename Codes, int... kSizes>
constexpr Entry widened() {
  static_assert(std::is_same_v<Codes, PlainE4m3>);
  return {launch_strips<WidenedStrip<T>, kSizes...>, Form::kWide};
}

}  // namespace qlinear::lockstep
