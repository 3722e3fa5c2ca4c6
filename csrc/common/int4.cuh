// From a word of eight packed codes to the A fragment of one 16 x 16 tensor-core step.
//
// With g = lane / 4 and t = lane % 4, a lane serves channels 2g and 2g + 1 of its strip. The low nibble
// of every byte belongs to the first and the high nibble to the second. Bytes 0 and 2 are columns 2t and
// 2t + 1; bytes 1 and 3 are the same, eight columns on. So one shift and four masks give four registers,
// and register i belongs to channel i % 2.
#pragma once

#include "common/pairs.cuh"

namespace qlinear {

using Fragment = uint32_t[4];

constexpr float kCodeBias = 8.0f;  // codes -8..7 are stored as 0..15

// Register i's nibbles, left where they lie: worth q for channel 0 and 16q for channel 1.
// `background` fills the other bits, in the same instruction.
__device__ inline uint32_t select_nibbles(uint32_t word, int i, uint32_t background = 0) {
  const uint32_t source = i < 2 ? word : word >> 8;
  const uint32_t mask = i % 2 ? 0x00f000f0u : 0x000f000fu;
  if (background == 0) return source & mask;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(source), "r"(mask), "r"(background));
  return result;
}

// Gives (code - zero) * kUnit, exactly, for integer zero points, at one multiply-add per register.
//
// fp16 drops the nibbles into the mantissa of 1024.0. bf16's mantissa is too short for that, but with no
// exponent at all a byte reads as the subnormal byte * 2^-133 (its top bit spills into the exponent, which
// continues the same line). That saves two shifts per word on the integer pipe, which is the busy one.
template <typename T>
struct Int4Centering {
  static constexpr float kUnit = kIsBf16<T> ? 0x1p-6f : 1.0f;

  Pair<T> offsets;  // one per channel

  __device__ explicit Int4Centering(float2 zeros = {0.0f, 0.0f}) {
    if constexpr (kIsBf16<T>) offsets = round_pair<T>((-kCodeBias - zeros.x) * kUnit, (-kCodeBias - zeros.y) * kUnit);
    else offsets = round_pair<T>(-1024.0f - kCodeBias - zeros.x, -64.0f - kCodeBias - zeros.y);
  }

  __device__ Pair<T> operator()(uint32_t word, int i) const {
    constexpr uint32_t kBackground = kIsBf16<T> ? 0 : 0x64006400u;
    constexpr uint32_t kLowFactor = kIsBf16<T> ? 0x7f007f00u : 0x3c003c00u;   // 2^127 or 1
    constexpr uint32_t kHighFactor = kIsBf16<T> ? 0x7d007d00u : 0x2c002c00u;  // a sixteenth of that
    return __hfma2(as_pair<T>(select_nibbles(word, i, kBackground)), as_pair<T>(i % 2 ? kHighFactor : kLowFactor),
                   broadcast(offsets, i % 2));
  }
};

}  // namespace qlinear
