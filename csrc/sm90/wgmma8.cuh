// W4A8 on the 8-bit tensor cores, at twice the 16-bit rate. The codes go in unscaled, which both e4m3 and int8
// hold exactly, and each step's sums are scaled into a second, fp32 set. So no weight is rounded.
// It takes groups of 128 or more without zero points; other weights run on wgmma16.cuh.
#pragma once

#include "sm90/tiled.cuh"

namespace qlinear::hopper {

// Four codes of one channel, as bytes worth code * kUnit. `word` has them in its low nibbles.
template <typename X>
struct Int4To;

template <>
struct Int4To<int8_t> {
  static constexpr float kUnit = 16.0f;
  __device__ static uint32_t first(uint32_t word) { return second(word << 4); }
  __device__ static uint32_t second(uint32_t word) { return (word & 0xf0f0f0f0u) ^ 0x80808080u; }
};

// An e4m3 byte below 16 is worth byte / 512, so only the sign takes work: 0x88 - nibble is the right byte for
// the nibbles 0 to 8, and tells them apart by its top bit.
template <>
struct Int4To<e4m3> {
  static constexpr float kUnit = 1.0f / 512;
  __device__ static uint32_t first(uint32_t word) {
    const uint32_t negative = 0x88888888u - (word & 0x0f0f0f0fu);
    const uint32_t is_negative = permute_bytes(negative, 0, 0xba98);
    return (negative & is_negative) | (word & 0x07070707u & ~is_negative);
  }
  __device__ static uint32_t second(uint32_t word) { return first(word >> 4); }
};

template <typename T, typename X, int kTokens, int kMaxWarps_>
struct Wgmma8 : TiledBody<T, Int4, kTokens, 1> {
  using Base = TiledBody<T, Int4, kTokens, 1>;
  using Base::kOctets;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr bool kWide = kTokens > 64;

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

        // Each wgmma runs while the next fragment is converted. The other warpgroup covers the scaling.
        StepSums<X, kOctets> partial;
        Fragment a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t word = codes.words[2 * j + i / 2];
            a[j][i] = i % 2 ? Int4To<X>::second(word) : Int4To<X>::first(word);
          }
          fence_registers(a[j]);
          cute::warpgroup_arrive();
          mma<X>(partial.values, a[j], x + j * 32 / 16, j > 0);
          cute::warpgroup_commit_batch();
        }
        partial.await();
        cta.release(cursor.stage);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) accumulate(sums[octet], partial[octet], scales);
      }
      Base::store(cta, output, sums, {1 / Int4To<X>::kUnit, 1 / Int4To<X>::kUnit}, warp, lane);
    }
  }

  static void launch(const Problem& problem, const Launch& launch) { Base::template launch<Wgmma8>(problem, launch); }
};

template <typename T, int kTokens, int kMaxWarps>
void launch_wgmma8(const Problem& problem, const Launch& launch) {
  require(problem.tiled.groups_per_step == 1 && problem.tiled.zero_type == DType::kNone && size_of(problem.x.type) == 1 &&
              problem.token_offsets == nullptr,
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
