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

// An e4m3 byte below 16 is worth byte / 512, so a code needs only its magnitude and its sign.
template <>
struct Int4To<e4m3> {
  static constexpr float kUnit = 1.0f / 512;
  __device__ static uint32_t first(uint32_t word) { return convert(word, word << 4); }
  __device__ static uint32_t second(uint32_t word) { return convert(word >> 4, word); }

  // The same codes twice: in the low nibbles of `low`, and in the high ones of `high`.
  __device__ static uint32_t convert(uint32_t low, uint32_t high) {
    return __vabsdiffu4(low & 0x0f0f0f0fu, 0x08080808u) | (~high & 0x80808080u);
  }
};

template <typename T, typename X, int kTokens, int kMaxWarps_>
struct Wgmma8 : TiledBody<T, Int4, kTokens, 1> {
  using Base = TiledBody<T, Int4, kTokens, 1>;
  using Base::kOctets;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr bool kWide = kTokens > 64;
  // Beyond 128 tokens a tile is taken in passes, which share the converted weights. While one warpgroup scales a pass,
  // the other has the tensor cores. int8 sums take twice as long to scale, so there each also runs one pass ahead.
  static constexpr int kAhead = kTokens > 128 && std::is_same_v<X, int8_t>;
  static constexpr int kPasses = kAhead ? kTokens / 64 : kTokens > 128 ? 2 : 1;
  static constexpr int kPassOctets = kOctets / kPasses;

  __device__ static void convert(Fragment& a, const Int4& codes, int quarter) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = codes.words[2 * quarter + i / 2];
      a[i] = i % 2 ? Int4To<X>::second(word) : Int4To<X>::first(word);
    }
    fence_registers(a);
  }

  template <DType kScaleType>
  __device__ static void multiply_tile(float4 (&sums)[kOctets], const Context& cta, RingCursor& cursor, int warp,
                                       int lane) {
    const int scales_offset = Base::groups_offset(cta.schedule.warps) + warp * kStripChannels * size_of(kScaleType);
    Int4 codes;
    const auto load_codes = [&] {
      cta.await(cursor);
      codes.load(cta.stage(cursor) + Base::kCodesOffset + warp * Int4::kBlockBytes, lane);
    };

    load_codes();
#pragma unroll 1
    for (int step = cta.first_step; step < cta.end_step; ++step) {
      const RingCursor current = cursor;
      cursor.advance(cta.schedule.stages);
      const uint64_t x = cta.descriptor(current);
      Fragment a[4];
      float2 scales;
      StepSums<X, kPassOctets> partials[1 + kAhead];

      const auto start = [&](int pass) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const bool converts = pass == 0 && kPasses > 1;  // under cover of the wgmma before
          if (converts) convert(a[j], codes, j);
          if (converts || j == 0) cute::warpgroup_arrive();
          mma<X>(partials[pass & kAhead].values, a[j], x + (pass * kPassOctets * 8 * kSwizzleBytes + j * 32) / 16,
                 j > 0);
        }
        cute::warpgroup_commit_batch();
      };
      const auto finish = [&](int pass) {
        auto& partial = partials[pass & kAhead];
        fence_registers(partial.values);
#pragma unroll
        for (int j = 0; j < kPassOctets; ++j) accumulate(sums[pass * kPassOctets + j], partial[j], scales);
        fence_registers(sums);  // or the next pass starts first, and needs another set of registers
      };

#pragma unroll
      for (int j = 0; j < 4 && kPasses == 1; ++j) convert(a[j], codes, j);
      start(0);
      scales = load_float_pair(cta.stage(current) + scales_offset, kScaleType, lane / 4);
#pragma unroll
      for (int pass = 1; pass < kPasses; ++pass) {
        if (kAhead) start(pass);
        cute::warpgroup_wait<kAhead>();
        finish(pass - 1);
        if (!kAhead) start(pass);
      }
      if (step + 1 < cta.end_step) load_codes();
      cute::warpgroup_wait<0>();
      cta.release(current.stage);
      finish(kPasses - 1);
    }
  }

  __device__ static void consume(const Context& cta, int warp, int lane) {
    await_previous_kernel();
    RingCursor cursor;
    for (int index = cta.first_tile; index < cta.schedule.tiles.count(); index += cta.schedule.workers) {
      const Tile tile = cta.schedule.tiles[index];
      const OutputWriter<T> output(cta.problem, tile.strip + warp, tile.token, lane);
      float4 sums[kOctets] = {};
      // A loop for each type, since every instruction in it competes with the scaling.
      const DType type = cta.problem.tiled.scale_type;
      if (type == DType::kBFloat16) multiply_tile<DType::kBFloat16>(sums, cta, cursor, warp, lane);
      else if (type == DType::kFloat16) multiply_tile<DType::kFloat16>(sums, cta, cursor, warp, lane);
      else multiply_tile<DType::kFloat32>(sums, cta, cursor, warp, lane);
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
