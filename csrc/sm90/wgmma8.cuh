// W4A8 on the 8-bit tensor cores, at twice the 16-bit rate. The codes go in unscaled, which both e4m3 and int8
// hold exactly, and each step's sums are scaled into a second, fp32 set. So no weight is rounded.
// Small groups, and zero points beyond -8..8, run on wgmma16.cuh.
#pragma once

#include "common/int4_bytes.cuh"
#include "common/records.cuh"
#include "sm90/tiled.cuh"

namespace qlinear::hopper {

template <typename T, typename X, Zeros kZeros, int kGroups, int kTokens, int kMaxWarps_>
struct Wgmma8 : TiledBody<Int4, kTokens, 1> {
  using Base = TiledBody<Int4, kTokens, 1>;
  using Converter = Int4To<X, kZeros == Zeros::kNarrow>;
  using Base::kOctets;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr Share kShare = kTokens > 64 ? kWhole : kAsNeeded;
  static constexpr bool kHasOutbox = kTokens > 128;
  // A group is taken in passes over parts of the tokens, so that one runs while the one before is scaled.
  // Below 32 tokens a wgmma's time no longer shrinks with them. Wide parts are best, but two must fit the registers.
  static constexpr int kParts = kTokens > 192 ? 4 : kTokens >= 64 ? 2 : 1;
  static constexpr int kPasses = kGroups * kParts, kPassOctets = kOctets / kParts;

  __device__ static void multiply_tile(float4 (&sums)[kOctets], const Context& cta, RingCursor& cursor, int warp,
                                       int lane) {
    const TiledWeight& weight = cta.problem.tiled;
    const RecordReader reader(weight, lane,
                              Base::groups_offset(cta.schedule.warps) + warp * weight.block_group_bytes());
    const int codes_at = kept(Base::kCodesOffset + warp * Int4::kBlockBytes + lane * 16);
    const auto record = [&](int group) { return cta.stage(cursor) + group * weight.group_bytes; };
    Int4 codes;
    Fragment weights[4];
    StepSums<X, kPassOctets> partials[2];
    float2 scales = {};

    const auto start = [&](int pass) {
      const int group = pass / kParts, part = pass % kParts;
      const Converter convert(kZeros != Zeros::kNone && part == 0 ? reader.zeros(record(group)) : 0);
      const uint64_t x = cta.descriptor(cursor, part * kPassOctets * 8 * kSwizzleBytes);
#pragma unroll
      for (int i = 0; i < 4 / kGroups; ++i) {
        const int quarter = 2 * group + i;
        if (part == 0) {  // under cover of the wgmma before
#pragma unroll
          for (int j = 0; j < 4; ++j) weights[quarter][j] = convert(codes.words[2 * quarter + j / 2], j % 2);
          fence_registers(weights[quarter]);
        }
        if (part == 0 || i == 0) cute::warpgroup_arrive();
        mma<X>(partials[pass % 2].values, weights[quarter], x + quarter * 32 / 16, /*accumulate=*/i > 0);
      }
      cute::warpgroup_commit_batch();
    };
    const auto finish = [&](int pass) {
      fence_registers(partials[pass % 2].values);
#pragma unroll
      for (int i = 0; i < kPassOctets; ++i)
        accumulate(sums[pass % kParts * kPassOctets + i], partials[pass % 2][i], scales);
      fence_registers(sums);
    };

    // A step's last pass is finished in the next step, so the first step finishes one of zeros.
    partials[(kPasses - 1) % 2] = {};
    int previous = -1;
#pragma unroll 1
    for (int left = cta.own_steps(); left > 0; --left, cta.advance(cursor)) {
      cta.await(cursor);
      codes.load(cta.stage(cursor) + codes_at, 0);
      cute::warpgroup_wait<0>();
      if (previous >= 0) cta.release(previous);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const bool shares_partials = pass == 0 && kPasses % 2 == 1;
        if (!shares_partials) start(pass);
        if (pass > 0) cute::warpgroup_wait<1>();
        finish((pass + kPasses - 1) % kPasses);
        if (shares_partials) start(pass);
        if (pass % kParts == 0) scales = reader.scales(record(pass / kParts));
      }
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    cta.release(previous);
    finish(kPasses - 1);
  }

  __device__ static void consume(const Context& cta, int warp, int lane) {
    await_previous_kernel();
    RingCursor cursor = cta.first_stage();
    for (int index = cta.first_tile; index < cta.schedule.tiles.count(); index += cta.schedule.workers) {
      const Tile tile = cta.schedule.tiles[index];
      prefetch_token_scales(cta.problem, tile.token);
      const OutputWriter<T> output(cta.problem, tile.strip + warp, tile.token, lane);
      float4 sums[kOctets] = {};
      multiply_tile(sums, cta, cursor, warp, lane);
      if (!cta.reduce(sums, warp, lane)) return;
      Base::template write<kHasOutbox>(cta, output, sums, {1 / Converter::kUnit, 1 / Converter::kUnit}, index, warp,
                                       lane);
    }
  }

  static void launch(const Problem& problem, const Launch& launch) { Base::template launch<Wgmma8>(problem, launch); }
};

template <typename T, typename X, int kTokens, int kMaxWarps>
void launch_wgmma8_on(const Problem& problem, const Launch& launch) {
  // Elsewhere, scaling twice a step costs all that the 8-bit tensor cores gain.
  if constexpr (std::is_same_v<X, e4m3> && kTokens > 64) {
    if (problem.tiled.groups_per_step == 2)
      return Wgmma8<T, X, Zeros::kNarrow, 2, kTokens, kMaxWarps>::launch(problem, launch);
  }
  require(problem.tiled.groups_per_step == 1, "this wgmma8 kernel cannot take groups of this size");
  if (problem.tiled.zero_type == DType::kNone)
    Wgmma8<T, X, Zeros::kNone, 1, kTokens, kMaxWarps>::launch(problem, launch);
  else Wgmma8<T, X, Zeros::kNarrow, 1, kTokens, kMaxWarps>::launch(problem, launch);
}

template <typename T, int kTokens, int kMaxWarps>
void launch_wgmma8(const Problem& problem, const Launch& launch) {
  require_byte_operands(problem);
  if (problem.x.type == DType::kE4m3) launch_wgmma8_on<T, e4m3, kTokens, kMaxWarps>(problem, launch);
  else launch_wgmma8_on<T, int8_t, kTokens, kMaxWarps>(problem, launch);
}

template <typename T, typename Codes, int kTokens, int kMaxWarps>
constexpr Entry wgmma8() {
  static_assert(std::is_same_v<Codes, Int4>);
  return {launch_wgmma8<T, kTokens, kMaxWarps>, Form::kShuffled};
}

}  // namespace qlinear::hopper
