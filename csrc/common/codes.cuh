// From a lane's share of a block of codes to the A fragments of 16-bit tensor-core instructions.
//
// With g = lane / 4 and t = lane % 4, a lane serves channels 2g and 2g + 1 of its strip. A step has eight
// slices of 16 columns, and register i of a slice's fragment belongs to channel i % 2.
#pragma once

#include <cuda_fp8.h>

#include "common/pairs.cuh"

namespace qlinear {

using Fragment = uint32_t[4];

constexpr int kSlices = kStepColumns / 16;

// prmt, in which bit 3 of a selector spreads the sign of the chosen byte.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

template <int kBits>
struct Words {
  static constexpr int kBlockBytes = kStripChannels * kStepColumns * kBits / 8;

  alignas(16) uint32_t words[kBlockBytes / 128];

  __device__ void load(const uint8_t* block, int lane) {
#pragma unroll
    for (int i = 0; i < kBlockBytes / 512; ++i) {
      reinterpret_cast<uint4*>(words)[i] = reinterpret_cast<const uint4*>(block)[i * 32 + lane];
    }
  }
};

// A word is a slice. The low nibble of every byte belongs to the first channel and the high nibble to the
// second. Bytes 0 and 2 are columns 2t and 2t + 1; bytes 1 and 3 are the same, eight columns on. So one
// shift and four masks give four registers.
struct Int4 : Words<4> {
  static constexpr bool kTiled = true;
  static constexpr int kBias = 8;         // a code is stored with this added
  static constexpr int kSecondShift = 4;  // the second channel's codes are left where they lie, this far up

  // Register i's two codes, one in each half. `background` fills the other bits, in the same instruction.
  __device__ uint32_t select(int slice, int i, uint32_t background = 0) const {
    const uint32_t source = i < 2 ? words[slice] : words[slice] >> 8;
    const uint32_t mask = i % 2 ? 0x00f000f0u : 0x000f000fu;
    if (background == 0) return source & mask;
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(source), "r"(mask), "r"(background));
    return result;
  }
};

// A word is one channel's share of a slice, and 16 bytes are its share of half a step.
struct Bytes : Words<8> {
  static constexpr int kBias = 128;
  static constexpr int kSecondShift = 0;

  __device__ static int index(int slice, int i) { return (slice / 4 * 2 + i % 2) * 4 + slice % 4; }
  __device__ uint32_t word(int slice, int i) const { return words[index(slice, i)]; }
};

template <bool kTiled_>
struct Int8Bytes : Bytes {
  static constexpr bool kTiled = kTiled_;

  __device__ uint32_t select(int slice, int i, uint32_t background = 0) const {
    const uint32_t biased = kTiled ? word(slice, i) : word(slice, i) ^ 0x80808080u;
    return permute_bytes(biased, background, i < 2 ? 0x5150 : 0x5352);
  }
};

using Int8 = Int8Bytes</*kTiled=*/true>;
using PlainInt8 = Int8Bytes</*kTiled=*/false>;

struct PlainE4m3 : Bytes {
  static constexpr bool kTiled = false;
};

// Gives (code - zero) * kUnit, exactly, for integer zero points, at one multiply-add per register.
//
// fp16 drops the codes into the mantissa of 1024.0. bf16's mantissa is too short for that, but with no
// exponent at all a byte reads as the subnormal byte * 2^-133 (its top bit spills into the exponent, which
// continues the same line). For int4 that saves two shifts per word on the integer pipe, the busy one.
template <typename T, typename Codes>
struct Centering {
  static constexpr float kUnit = kIsBf16<T> ? 0x1p-6f : 1.0f;
  static constexpr uint32_t kBackground = kIsBf16<T> ? 0 : 0x64006400u;
  static constexpr uint32_t kFirst = kIsBf16<T> ? 0x7f007f00u : 0x3c003c00u;  // 2^127 or 1

  Pair<T> offsets;  // one per channel

  // `zeros` holds an int8 zero point in the low byte of each half. They become floats by the same trick, biased by 128.
  __device__ explicit Centering(uint32_t zeros = 0) {
    constexpr int kBase = kIsBf16<T> ? 0 : 1024, kRest = 128 - Codes::kBias + kBase;
    const uint32_t biased = zeros ^ (kBackground | 0x00800080u);
    offsets = __hfma2(as_pair<T>(biased), as_pair<T>(kFirst | 0x80008000u),
                      round_pair<T>((kRest - kBase) * kUnit, (kRest - (kBase >> Codes::kSecondShift)) * kUnit));
  }

  __device__ Pair<T> operator()(const Codes& codes, int slice, int i) const {
    constexpr uint32_t kSecond = kFirst - Codes::kSecondShift * (kIsBf16<T> ? 0x00800080u : 0x04000400u);
    return __hfma2(as_pair<T>(codes.select(slice, i, kBackground)), as_pair<T>(i % 2 ? kSecond : kFirst),
                   broadcast(offsets, i % 2));
  }
};

// e4m3 has an instruction that makes it fp16, from Ada on. Otherwise it moves into the wider type's sign, exponent and
// mantissa fields; a product then corrects the exponent's bias.
template <typename T>
struct Centering<T, PlainE4m3> {
  static constexpr float kUnit = 1.0f;

  __device__ explicit Centering(uint32_t no_zeros = 0) {}

  __device__ Pair<T> operator()(const PlainE4m3& codes, int slice, int i) const {
#if __CUDA_ARCH__ >= 890
    if constexpr (!kIsBf16<T>) {
      uint16_t halves[2];  // taken apart like this, they cost no shift
      asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes.word(slice, i)));
      return __nv_cvt_fp8x2_to_halfraw2(halves[i / 2], __NV_E4M3);
    }
#endif
    const uint32_t extended = permute_bytes(codes.word(slice, i), 0, i < 2 ? 0x9180 : 0xb3a2);
    const uint32_t fields = kIsBf16<T> ? extended << 4 & 0x87f087f0u : extended << 7 & 0xbf80bf80u;
    return __hmul2(as_pair<T>(fields), as_pair<T>(kIsBf16<T> ? 0x7b807b80u : 0x5c005c00u));  // 2^120 or 2^8
  }
};

}  // namespace qlinear
