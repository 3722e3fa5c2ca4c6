// int4 codes as operands of the 8-bit tensor cores. Both e4m3 and int8 hold them exactly.
#pragma once

#include "common/mma.cuh"

namespace qlinear {

// (word & mask) ^ flip. With two constants, the compiler would spend two instructions on it.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
  return result;
}

// Turns a word into four codes of one channel, as bytes worth (code - zero) * kUnit. Channel 0 has the low nibbles.
template <typename X, bool kZeros>
struct Int4To {
  // An e4m3 byte up to 16 is worth byte / 512, so there a code needs only its magnitude and its sign.
  static constexpr float kUnit = std::is_same_v<X, e4m3> ? 1.0f / 512 : kZeros ? 1.0f : 16.0f;
  static constexpr uint32_t kTops = 0x80808080u;  // set first, they keep a byte from borrowing from the next

  uint32_t centers[2];  // each channel's stored code that means zero, in all four bytes

  __device__ explicit Int4To(uint32_t zeros) {
    const uint32_t stored = (zeros + 0x00080008u) & 0x001f001fu;
    centers[0] = __byte_perm(stored, 0, 0x0000), centers[1] = __byte_perm(stored, 0, 0x2222);
  }

  __device__ uint32_t operator()(uint32_t word, int channel) const {
    const uint32_t low = (channel ? word >> 4 : word) & 0x0f0f0f0fu, high = channel ? word : word << 4;
    if constexpr (std::is_same_v<X, e4m3>) {
      const uint32_t signs = kZeros ? ~kTops + centers[channel] - low : ~high;
      return __vabsdiffu4(low, centers[channel]) | (signs & kTops);
    } else {
      return kZeros ? (low + (kTops - centers[channel])) ^ kTops : mask_and_flip(high, 0xf0f0f0f0u, kTops);
    }
  }
};

enum class Zeros { kNone, kNarrow };

inline void require_byte_operands(const Problem& problem) {
  const DType zero_type = problem.tiled.zero_type;
  require((zero_type == DType::kNone || zero_type == DType::kInt4) && size_of(problem.x.type) == 1 &&
              problem.token_offsets == nullptr,
          "this kernel needs symmetric 8-bit activations, and zero points within -8..8");
}

}  // namespace qlinear
