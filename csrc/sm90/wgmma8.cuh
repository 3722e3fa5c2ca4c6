// W4A8 on the 8-bit tensor cores, at twice the 16-bit rate. The codes go in unscaled, which both e4m3 and int8
// hold exactly, and each step's sums are scaled into a second, fp32 set. So no weight is rounded.
// It takes groups of 128 or more without zero points; other weights run on wgmma16.cuh.
#pragma once

#include "sm90/tiled.cuh"

namespace qlinear::hopper {

// (word & mask) ^ flip. With two constants, the compiler would spend two instructions on it.
__device__ inline uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flip) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
  return result;
}

// Four codes of one channel, as bytes worth code * kUnit. The first channel has a word's low nibbles.
template <typename X>
struct Int4To;

template <>
struct Int4To<int8_t> {
  static constexpr float kUnit = 16.0f;
  __device__ static uint32_t first(uint32_t word) { return second(word << 4); }
  __device__ static uint32_t second(uint32_t word) { return mask_and_flip(word, 0xf0f0f0f0u, 0x80808080u); }
};

// An e4m3 byte below 16 is worth byte / 512. So a code's two's complement is its own byte if the code is
// not negative, and 0x90 minus that if it is.
template <>
struct Int4To<e4m3> {
  static constexpr float kUnit = 1.0f / 512;
  __device__ static uint32_t first(uint32_t word) { return convert(word, word << 4); }
  __device__ static uint32_t second(uint32_t word) { return convert(word >> 4, word); }

  // The same codes twice: in the low nibbles of `low`, and in the high ones of `high`.
  __device__ static uint32_t convert(uint32_t low, uint32_t high) {
    const uint32_t nibbles = mask_and_flip(low, 0x0f0f0f0fu, 0x08080808u);
    const uint32_t not_negative = permute_bytes(high, 0, 0xba98);
    return (nibbles & not_negative) | ((0x90909090u - nibbles) & ~not_negative);
  }
};

template <typename T, typename X, int kTokens, int kMaxWarps_>
struct Wgmma8 : TiledBody<T, Int4, kTokens, 1> {
  using Base = TiledBody<T, Int4, kTokens, 1>;
  using Base::kOctets;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr bool kWide = kTokens > 64;
  // A wide tile takes its tokens in two passes, which share the converted weights and one set of StepSums.
  static constexpr int kPassOctets = kTokens > 128 ? kOctets / 2 : kOctets;

  __device__ static void consume(const Context& cta, int warp, int lane) {
    const TiledWeight& weight = cta.problem.tiled;
    const TileOrder& tiles = cta.schedule.tiles;
    const int groups_offset = Base::groups_offset(cta.schedule.warps) + warp * weight.group_bytes;
    await_previous_kernel();

    RingCursor cursor;
    for (int index = cta.first_tile; index < tiles.count(); index += cta.schedule.workers) {
      const Tile tile = tiles[index];
      const OutputWriter<T> output(cta.problem, tile.strip + warp, tile.token, lane);
      float4 sums[kOctets] = {};
#pragma unroll 1
      for (int step = cta.first_step; step < cta.end_step; ++step, cursor.advance(cta.schedule.stages)) {
        const uint8_t* stage = cta.stage(cursor);
        const uint64_t x = describe_tile(stage);
        cta.await(cursor);
        Int4 codes;
        codes.load(stage + Base::kCodesOffset + warp * Int4::kBlockBytes, lane);
        const float2 scales = load_float_pair(stage + groups_offset, weight.scale_type, lane / 4);
        Fragment a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t word = codes.words[2 * j + i / 2];
            a[j][i] = i % 2 ? Int4To<X>::second(word) : Int4To<X>::first(word);
          }
          fence_registers(a[j]);
        }

        // While this warpgroup converts or scales, the other has the tensor cores.
#pragma unroll
        for (int first = 0; first < kOctets; first += kPassOctets) {
          StepSums<X, kPassOctets> partial;
          cute::warpgroup_arrive();
#pragma unroll
          for (int j = 0; j < 4; ++j)
            mma<X>(partial.values, a[j], x + (first * 8 * kSwizzleBytes + j * 32) / 16, j > 0);
          cute::warpgroup_commit_batch();
          partial.await();
          if (first + kPassOctets == kOctets) cta.release(cursor.stage);
#pragma unroll
          for (int octet = 0; octet < kPassOctets; ++octet) accumulate(sums[first + octet], partial[octet], scales);
          fence_registers(sums);  // or the next pass starts first, and needs a third set of registers
        }
      }
      Base::store(cta, output, sums, {1 / Int4To<X>::kUnit, 1 / Int4To<X>::kUnit}, warp, lane);
    }
  }

  static void launch(const Problem& problem, const Launch& launch) { Base::template launch<Wgmma8>(problem, launch); }
};

template <typename T, int kTokens, int kMaxWarps>
void launch_wgmma8(const Problem& problem, const Launch& launch) {
  require(problem.tiled.groups_per_step == 1 && problem.tiled.zero_type == DType::kNone &&
              size_of(problem.x.type) == 1 && problem.token_offsets == nullptr,
          "the wgmma8 kernel needs 8-bit activations, groups of 128 or more, and no zero points");
  if (problem.x.type == DType::kE4m3) Wgmma8<T, e4m3, kTokens, kMaxWarps>::launch(problem, launch);
  else Wgmma8<T, int8_t, kTokens, kMaxWarps>::launch(problem, launch);
}

template <typename T, typename Codes, int kTokens, int kMaxWarps>
constexpr Entry wgmma8() {
  static_assert(std::is_same_v<Codes, Int4>);
  return {launch_wgmma8<T, kTokens, kMaxWarps>, Form::kShuffled};
}

}  // namespace qlinear::hopper
