// Tiled weights on the 16-bit tensor cores. Weights are scaled as they are converted, so one set
// of sums serves all of K. 8-bit activations come as 16-bit floats, which hold their codes exactly.
#pragma once

// For 160 tokens. It slows the compiler, so the other families go without.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "common/dequantize.cuh"
#include "sm90/tiled.cuh"

namespace qlinear::hopper {

constexpr int kAnyGroups = 0;  // per step, where the count is known only at run time

// Experts fill their tiles unevenly, so one size has a main loop for every multiple of a granule of tokens. The other
// sizes have no registers to spare for that.
template <int kTokens>
constexpr int kGranuleOf = kTokens == 192 ? 32 : 0;

template <typename Dequantizer, int kGroups, int kTokens, int kMaxWarps_>
struct Wgmma16 : TiledBody<typename Dequantizer::Codes, kTokens, 2, kGranuleOf<kTokens>> {
  using T = typename Dequantizer::Element;
  using Codes = typename Dequantizer::Codes;
  using Base = TiledBody<Codes, kTokens, 2, kGranuleOf<kTokens>>;
  using Base::kGranule;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr Share kShare = kTokens > 128 ? kWhole : kAsNeeded;
  static constexpr bool kHasOutbox = kTokens == 192;  // at 256, it would leave only two stages
  // Slices converted while the previous batch multiplies. Two batches of fragments are live at once.
  static constexpr int kBatch = kTokens <= 32 ? 4 : 2;
  static_assert(kSlices == 8 && kMaxGroupsPerStep == 4, "multiply_tile starts groups only at slices 0, 2, 4 and 6");

  template <int kUsed>
  __device__ static void multiply_tile(float4 (&sums)[kUsed], Dequantizer dequantize, const Context& cta,
                                       RingCursor& cursor, int warp, int lane) {
    const TiledWeight& weight = cta.problem.tiled;
    const RecordReader reader(weight, lane,
                              Base::groups_offset(cta.schedule.warps) + warp * weight.block_group_bytes());
    const int codes_at = kept(Base::kCodesOffset + warp * Codes::kBlockBytes + lane * 16);
    const int groups = kGroups == kAnyGroups ? weight.groups_per_step : kGroups;
    int previous = -1;  // a stage is free once a batch of the next one has been issued and waited on

    Fragment a[2][kBatch];
    fence_registers(sums);
#pragma unroll 1
    for (int left = cta.own_steps(); left > 0; --left, cta.advance(cursor)) {
      const uint8_t* stage = cta.stage(cursor);
      const uint8_t* record = stage;
      const uint64_t x = cta.descriptor(cursor);
      cta.await(cursor);
      Codes codes;
      codes.load(stage + codes_at, 0);

#pragma unroll
      for (int batch = 0; batch < kSlices / kBatch; ++batch) {
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const int slice = batch * kBatch + j;
          if (slice == 0 || (slice == 4 && groups >= 2) || (slice % 4 == 2 && groups == 4)) {
            dequantize.start_group(record, reader);
            record += weight.group_bytes;
          }
#pragma unroll
          for (int i = 0; i < 4; ++i) a[batch % 2][j][i] = dequantize(codes, slice, i);
          fence_registers(a[batch % 2][j]);
        }
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const int slice = batch * kBatch + j;
          mma<T>(sums, a[batch % 2][j], x + (slice / 4 * Base::kBoxBytes + slice % 4 * 32) / 16);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (batch == 0 && previous >= 0) cta.release(previous);
      }
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    fence_registers(sums);
    cta.release(previous);
  }

  // On the narrowest loop that covers `tokens`; one of a single granule would be no faster than the next.
  // Returns false where the sums went to another part of K.
  template <int kWidth = kTokens, typename Channels>
  __device__ static bool run_tile(const Context& cta, const Tile& tile, int index, int tokens, Channels channels,
                                  RingCursor& cursor, int warp, int lane) {
    if constexpr (kGranule != 0 && kWidth > 2 * kGranule) {
      if (tokens <= kWidth - kGranule)
        return run_tile<kWidth - kGranule>(cta, tile, index, tokens, channels, cursor, warp, lane);
    }
    prefetch_token_scales(cta.problem, tile.token);
    const OutputWriter<T> output(cta.problem, tile.strip + warp, tile.token, lane);
    float4 sums[kWidth / 8] = {};
    multiply_tile(sums, Dequantizer(channels), cta, cursor, warp, lane);
    if (kWidth == kTokens && !cta.reduce(sums, warp, lane)) return false;
    Base::template write<kHasOutbox>(cta, output, sums, Dequantizer::output_factors(channels), index, warp, lane);
    return true;
  }

  __device__ static void consume(const Context& cta, int warp, int lane) {
    const TileOrder& tiles = cta.schedule.tiles;
    const auto load_channels = [&](int index) {
      const Tile tile = tiles[min(index, tiles.count() - 1)];
      const int strip = tile.expert_strip + min(tile.strip + warp, cta.problem.strips - 1);
      using Two = std::conditional_t<kIsFp4<Codes>, float2, uint16_t>;
      return static_cast<const Two*>(cta.problem.tiled.channels)[strip * kStripChannels / 2 + lane / 4];
    };
    // Exponents are needed as a tile begins, so they are loaded one ahead. FP4's factors can wait for its end.
    uint32_t next_exponents;  // two, in one register
    if constexpr (!kIsFp4<Codes>) next_exponents = load_channels(cta.first_tile);
    await_previous_kernel();

    RingCursor cursor = cta.first_stage();
    for (int index = cta.first_tile; index < tiles.count(); index += cta.schedule.workers) {
      const Tile tile = tiles[index];
      std::conditional_t<kIsFp4<Codes>, float2, char2> channels;
      if constexpr (kIsFp4<Codes>) {
        channels = load_channels(index);
      } else {
        channels = make_char2(next_exponents, next_exponents >> 8);
        next_exponents = load_channels(index + cta.schedule.workers);
      }
      const int tokens = kGranule != 0 && !cta.splits_k() ? kept_uniform(tile.end - tile.token) : kTokens;
      if (!run_tile(cta, tile, index, tokens, channels, cursor, warp, lane)) return;
    }
  }

  static void launch(const Problem& problem, const Launch& launch) {
    const int groups = problem.tiled.groups_per_step;
    require(kGroups == kAnyGroups ? groups == 1 || groups == 2 || groups == 4 : groups == kGroups,
            "this wgmma16 kernel cannot take groups of this size");
    Base::template launch<Wgmma16>(problem, launch);
  }
};

template <typename Dequantizer, int kTokens, int kMaxWarps>
void launch_by_groups(const Problem& problem, const Launch& launch) {
  using T = typename Dequantizer::Element;
  using Codes = typename Dequantizer::Codes;
  if constexpr (kIsFp4<Codes>) {
    Wgmma16<Dequantizer, Codes::kRecords, kTokens, kMaxWarps>::launch(problem, launch);
  } else {
    // Narrow tiles cannot hide the branches that look for a new group, so there the usual weights get a loop without.
    constexpr bool kIsUsual =
        std::is_same_v<Dequantizer, FoldedScale<Int4>> || std::is_same_v<Dequantizer, NativeScale<T, Int4>>;
    if constexpr (kTokens <= 96 && kIsUsual) {
      if (problem.tiled.groups_per_step == 1)
        return Wgmma16<Dequantizer, /*kGroups=*/1, kTokens, kMaxWarps>::launch(problem, launch);
    }
    Wgmma16<Dequantizer, kAnyGroups, kTokens, kMaxWarps>::launch(problem, launch);
  }
}

template <typename T, typename Codes, int kTokens, int kMaxWarps>
void launch_wgmma16(const Problem& problem, const Launch& launch) {
  with_dequantizer<T, Codes>(problem.tiled, [&](auto* kind) {
    launch_by_groups<std::remove_pointer_t<decltype(kind)>, kTokens, kMaxWarps>(problem, launch);
  });
}

template <typename T, typename Codes, int kTokens, int kMaxWarps>
constexpr Entry wgmma16() {
  return {launch_wgmma16<T, Codes, kTokens, kMaxWarps>, Form::kWide};
}

}  // namespace qlinear::hopper
