// FP4 weights, from codes and one-byte scales to the A fragments of 16-bit tensor-core instructions.
//
// A code times its group's scale is exact in bf16 and in fp16, so one set of sums serves all of K. The rest of a
// channel's scale, which would round, joins the epilogue. docs/layout.md has the bits.
#pragma once

#include "common/codes.cuh"

namespace qlinear {

// As in Int4, a word is a slice, and each half of it has one code of every register.
template <int kGroupSlices_>
struct Fp4 : Words<4> {
  static constexpr bool kTiled = true;
  static constexpr int kGroupSlices = kGroupSlices_;
  static constexpr int kRecords = kSlices / kGroupSlices / 2;  // per step. A record has the scales of two groups

  // Register i's codes times 2^-126 in bf16, or 2^-14 in fp16: their magnitudes straddle the end of the exponent.
  // In bf16, the first register takes no shift, and the second a single one.
  template <typename T>
  __device__ Pair<T> select(int slice, int i) const {
    constexpr int kSigns[] = {15, 12, 14, 13}, kMagnitudes[] = {6, 3, 0, 9}, kTarget = kIsBf16<T> ? 6 : 9;
    const auto moved = [word = words[slice]](int by) { return by >= 0 ? word << by : word >> -by; };
    return as_pair<T>((moved(15 - kSigns[i]) & 0x80008000u) | (moved(kTarget - kMagnitudes[i]) & 0x70007u << kTarget));
  }
};

// Each turns a scale byte in each half of `bytes` into a 16-bit float, so large that code * scale comes to kUnit times
// the weight, apart from the channel's factor.
struct Mxfp4 : Fp4<2> {
  static constexpr float kUnit = 2.0f;

  // A channel's largest exponent is stored as 254, which becomes the type's largest.
  template <typename T>
  __device__ static Pair<T> scales(uint32_t bytes) {
    return as_pair<T>(kIsBf16<T> ? bytes << 7 : __vsubus2(bytes, (254 - 30) * 0x10001u) << 10);
  }
};

struct Nvfp4 : Fp4<1> {
  static constexpr float kUnit = 0x1p-8f;

  // Products correct the exponent's bias, since a sum would get zero and the subnormals wrong.
  template <typename T>
  __device__ static Pair<T> scales(uint32_t bytes) {
    const Pair<T> gain = as_pair<T>(kIsBf16<T> ? 0x7b007b00u : 0x74007400u);  // 2^119 or 2^14
    if constexpr (kIsBf16<T>) return __hmul2(__hmul2(as_pair<T>(bytes << 4), gain), gain);
    else return __hmul2(as_pair<T>(bytes << 7), gain);
  }
};

template <typename Codes>
constexpr bool kIsFp4 = std::is_same_v<Codes, Mxfp4> || std::is_same_v<Codes, Nvfp4>;

// A lane's share of a record: in each half, a channel's two scales.
template <typename T, typename Codes>
struct Fp4Scaling {
  uint32_t record;

  __device__ uint32_t operator()(const Codes& codes, int slice, int i) const {
    const uint32_t bytes = permute_bytes(record, 0, slice / Codes::kGroupSlices % 2 ? 0x4341 : 0x4240);
    return as_bits(__hmul2(codes.template select<T>(slice, i), broadcast(Codes::template scales<T>(bytes), i % 2)));
  }

  // For a channel's sums. A negative number is a divisor, which is how compressed-tensors gives NVFP4's.
  __device__ static float output_factor(float stored) {
    return (std::is_same_v<Codes, Nvfp4> && stored < 0 ? __fdividef(-1.0f, stored) : stored) * (1 / Codes::kUnit);
  }
};

}  // namespace qlinear
