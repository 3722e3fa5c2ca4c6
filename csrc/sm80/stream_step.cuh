// One step of the streaming kernel, for one warp: from codes and x in shared memory to scaled fp32 sums.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "common/epilogue.cuh"
#include "common/fp4.cuh"
#include "common/int4_bytes.cuh"
#include "common/mma.cuh"
#include "common/records.cuh"
#include "sm80/stream_input.cuh"

namespace qlinear::stream {

// One step of x, as B fragments. Absent tokens repeat the last one.
template <typename C>
struct Activations {
  using Factor = typename C::Factor;
  static constexpr int kPairs = kRowBytes<Factor> / 64;  // of slices, which are 32 bytes

  uint32_t words[C::kOctets][4 * kPairs];

  // Where a lane reads, from the first row.
  struct Offsets {
    int of_pair[C::kOctets][2];  // of slices; the second half of the step lies 128 bytes on

    __device__ Offsets(int base, int rows, int lane) {
#pragma unroll
      for (int octet = 0; octet < C::kOctets; ++octet) {
        const int row = min(octet * 8 + (C::Codes::kTiled ? lane % 8 : lane / 4), rows - 1);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair)
          of_pair[octet][pair] =
              kept(base + x_position<Factor>(row, C::Codes::kTiled ? pair * 4 + lane / 8 : lane % 4 * 2 + pair));
      }
    }
  };

  __device__ Activations(const uint8_t* x, const Offsets& offsets) {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        const uint8_t* const source = x + offsets.of_pair[octet][pair % 2] + pair / 2 * 128;
        uint32_t* const b = words[octet] + 4 * pair;
        if constexpr (C::Codes::kTiled) {
          cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), b[0], b[1], b[2], b[3]);
        } else {
          const uint4 piece = *reinterpret_cast<const uint4*>(source);
          b[0] = piece.x, b[1] = piece.y, b[2] = piece.z, b[3] = piece.w;
        }
      }
    }
  }

  template <typename Four>
  __device__ void multiply(Four (&sums)[C::kOctets], const Fragment& a, int slice) const {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet)
      warp_mma<Factor>(sums[octet], a, words[octet][2 * slice], words[octet][2 * slice + 1]);
  }
};

// A float zero point cannot join the codes exactly, so zero * sum(x) comes off a group's sums instead.
template <typename C, typename ZerosOf>
__device__ inline void subtract_float_zeros(float4 (&partial)[C::kStrips][C::kOctets], const Activations<C>& x,
                                            int group, ZerosOf zeros_of) {
  using T = typename C::Factor;
  constexpr int kGroupSlices = kSlices / C::kGroups;
  constexpr float kUnit = Centering<T, typename C::Codes>::kUnit;
  const uint32_t unit = as_bits(round_pair<T>(kUnit, kUnit));
  float4 x_sums[C::kOctets] = {};
#pragma unroll
  for (int slice = 0; slice < kGroupSlices; ++slice)
    x.multiply(x_sums, {unit, unit, unit, unit}, group * kGroupSlices + slice);
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
    const float2 zeros = zeros_of(strip);
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet)
      accumulate(partial[strip][octet], x_sums[octet], {-zeros.x, -zeros.y});
  }
}

// Adds one stage's product to `sums`, in units of Centering::kUnit.
template <typename C>
__device__ inline void multiply_step(float4 (&sums)[C::kStrips][C::kOctets], const uint8_t* stage,
                                     const typename C::Codes (&codes)[C::kStrips], const Activations<C>& x,
                                     float2 token_scales, const TiledWeight& weight, const RecordReader& reader,
                                     int lane) {
  using T = typename C::Factor;
  using Codes = typename C::Codes;
  constexpr int kGroupSlices = kSlices / C::kGroups;
  const int group_bytes = Codes::kTiled ? weight.group_bytes : kPlainRecordBytes;
  const auto record = [&](int strip, int group) {
    return stage + C::kCodeBytes + (strip * C::kGroups + group) * group_bytes;
  };

#pragma unroll
  for (int group = 0; group < C::kGroups; ++group) {
    Centering<T, Codes> centering[C::kStrips];
#pragma unroll
    for (int strip = 0; strip < C::kStrips && Codes::kTiled; ++strip)
      centering[strip] = Centering<T, Codes>(reader.zeros(record(strip, group)));

    float4 partial[C::kStrips][C::kOctets] = {};
#pragma unroll
    for (int slice = group * kGroupSlices; slice < (group + 1) * kGroupSlices; ++slice) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        Fragment a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = as_bits(centering[strip](codes[strip], slice, i));
        x.multiply(partial[strip], a, slice);
      }
    }

    if (std::is_same_v<Codes, Int4> && !C::kFused && __builtin_expect(is_float(weight.zero_type), false))
      subtract_float_zeros(partial, x, group, [&](int strip) { return reader.float_zeros(record(strip, group)); });
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      const float2 scales = Codes::kTiled ? reader.scales(record(strip, group))
                                          : load_float_pair(record(strip, group), DType::kFloat32, lane / 4);
      if constexpr (C::kFused) scale_tokens(partial[strip][0], token_scales);
#pragma unroll
      for (int octet = 0; octet < C::kOctets; ++octet) accumulate(sums[strip][octet], partial[strip][octet], scales);
    }
  }
}

// The same on the int8 tensor cores, in units of 1, with half the instructions.
template <typename C>
__device__ inline void multiply_int8_step(float4 (&sums)[C::kStrips][C::kOctets], const uint8_t* stage,
                                          const Int4 (&codes)[C::kStrips], const Activations<C>& x,
                                          const TiledWeight& weight, const RecordReader& reader) {
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
    const uint8_t* const record = stage + C::kCodeBytes + strip * weight.group_bytes;
    const Int4To<int8_t, /*kZeros=*/true> convert(reader.zeros(record));
    uint4 partial[C::kOctets] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices / 2; ++slice) {
      Fragment a;
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = convert(codes[strip].words[2 * slice + i / 2], i % 2);
      x.multiply(partial, a, slice);
    }
    const float2 scales = reader.scales(record);
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) accumulate(sums[strip][octet], as_floats(partial[octet]), scales);
  }
}

// The same for FP4, whose scales go on the weights.
template <typename C>
__device__ inline void multiply_fp4_step(float4 (&sums)[C::kStrips][C::kOctets], const uint8_t* stage,
                                         const typename C::Codes (&codes)[C::kStrips], const Activations<C>& x,
                                         const RecordReader& reader) {
  using Codes = typename C::Codes;
  constexpr int kRecordSlices = kSlices / C::kGroups, kRecordBytes = 2 * kStripChannels;
  Fp4Scaling<typename C::Factor, Codes> scaling[C::kStrips];
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      const int record = strip * C::kGroups + slice / kRecordSlices;
      if (slice % kRecordSlices == 0)
        scaling[strip] = {reader.fp4_scales(stage + C::kCodeBytes + record * kRecordBytes)};
      Fragment a;
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = scaling[strip](codes[strip], slice, i);
      x.multiply(sums[strip], a, slice);
    }
  }
}

// What turns a channel's sums into outputs.
template <typename C>
class OutputFactor {
  using T = typename C::Factor;
  using Codes = typename C::Codes;

 public:
  // `channel` counts within the expert that starts at `expert_strip`.
  __device__ OutputFactor(const Problem& problem, int expert_strip, int channel) {
    if constexpr (kIsFp4<Codes>) {
      const int index = expert_strip * kStripChannels + min(channel, problem.n - 1);
      stored_ = static_cast<const float*>(problem.tiled.channels)[index];
    }
  }

  __device__ float value() const {
    if constexpr (kIsFp4<Codes>) return Fp4Scaling<T, Codes>::output_factor(stored_);
    else if constexpr (sizeof(T) == 1) return 1.0f;
    else return 1 / Centering<T, Codes>::kUnit;
  }

 private:
  float stored_;
};

}  // namespace qlinear::stream
