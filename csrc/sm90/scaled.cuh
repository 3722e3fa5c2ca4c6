// W8A8 and scaled_mm: both operands are plain 8-bit matrices, which TMA feeds straight to wgmma.
//
// One operand supplies the tile's rows (wgmma's A, 16 for each warp) and the other its columns (B). Swapped,
// the weights are the rows, so tokens pad to 8 rather than 64 and K can be split; unswapped, the tokens are,
// so a block of weights has one scale for a whole tile and scaling costs one instruction per sum.
#pragma once

#include "sm80/async_copy.cuh"
#include "sm90/mma.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scaled_epilogue.cuh"

namespace qlinear::hopper {

// A stage is [columns | rows | column scales | row scales]. A warp takes kPasses sets of 16 rows in turn.
template <typename Out, typename X, bool kSwapped, int kColumns, int kPasses, int kMaxWarps_>
struct Scaled {
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr int kOctets = kColumns / 8;
  static constexpr bool kWide = kPasses > 1;
  static constexpr bool kSplits = kSwapped;
  static constexpr int kArrivals = 2 * 32;
  static constexpr int kRowsOffset = kColumns * kSwizzleBytes;
  static_assert(!kSplits || kPasses == 1, "SplitK takes one set of sums");

  __host__ __device__ static int rows(int warps) { return warps * 16 * kPasses; }
  __host__ __device__ static int scales_offset(int warps) { return kRowsOffset + rows(warps) * kSwizzleBytes; }

  // Scales that change along K apply to each step. The others come with the last step alone, and apply to the whole
  // sum.
  __host__ __device__ static bool varies(const Operand& operand) { return operand.scales.step_stride != 0; }

  // Scales come by cp.async, which unlike TMA takes any stride and spreads a block's scale over its rows.
  template <bool kIsWeight>
  __device__ static void produce(const Context& cta, const CUtensorMap& map) {
    constexpr bool kIsRows = kIsWeight == kSwapped;
    const Operand& operand = kIsWeight ? cta.problem.plain : cta.problem.x;
    const int count = kIsRows ? rows(cta.schedule.warps) : kColumns;
    const bool vary = varies(operand);
    const int scale_count = vary && !kSwapped && !kIsRows ? 1 : count;
    const CacheHint hint = kIsWeight ? cta.weight_hint() : CacheHint::EVICT_NORMAL;
    cta.produce([&](Tile tile, int step, uint8_t* stage, Barrier& full) {
      const int first = kIsWeight ? tile.strip * kStripChannels : tile.token;
      if (cute::elect_one_sync()) {
        full.expect_transaction(box_rows(operand, count) * kSwizzleBytes);
        copy_box(stage + (kIsRows ? kRowsOffset : 0), map, step * kStepColumns, first, full, hint);
      }
      if (vary || step == cta.end_step - 1) {
        float* const scales =
            reinterpret_cast<float*>(stage + scales_offset(cta.schedule.warps)) + (kIsRows ? kColumns : 0);
#pragma unroll 2
        for (int i = threadIdx.x % 32; i < scale_count; i += 32) {
          copy_float_async(scales + i, operand.scales.at(min(first + i, operand.rows - 1), step));
        }
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    });
    cute::cp_async_wait<0>();  // a thread must outlive its copies
  }
  __device__ static void produce_weights(const Context& cta, const CUtensorMap& map) { produce<true>(cta, map); }
  __device__ static void produce_activations(const Context& cta, const CUtensorMap& map) { produce<false>(cta, map); }

  __device__ static void multiply_tile(float4 (&sums)[kPasses][kOctets], const Context& cta, RingCursor& cursor,
                                       int warp, int lane) {
    const bool rows_vary = varies(kSwapped ? cta.problem.plain : cta.problem.x);
    const bool columns_vary = varies(kSwapped ? cta.problem.x : cta.problem.plain);
    const float2 ones = {1.0f, 1.0f};
#pragma unroll 1
    for (int step = cta.first_step; step < cta.end_step; ++step, cursor.advance(cta.schedule.stages)) {
      const uint8_t* stage = cta.stage(cursor);
      const float* column_scales = reinterpret_cast<const float*>(stage + scales_offset(cta.schedule.warps));
      const auto column_pair = [&](int octet) {
        return reinterpret_cast<const float2*>(column_scales)[octet * 4 + lane % 4];
      };
      const auto row_pair = [&](int pass) {
        const float* own = column_scales + kColumns + first_row(warp, pass) + lane / 4;
        return float2{own[0], own[8]};
      };
      cta.await(cursor);

#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const uint64_t a = describe_tile(stage + kRowsOffset + first_row(warp / 4 * 4, pass) * kSwizzleBytes);
        const uint64_t b = describe_tile(stage);
        StepSums<X, kOctets> partial;
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < 4; ++j) mma<X>(partial.values, a + j * 32 / 16, b + j * 32 / 16, j > 0);
        cute::warpgroup_commit_batch();
        float2 factors = rows_vary ? row_pair(pass) : ones;
        if (!kSwapped && columns_vary) factors = {factors.x * column_scales[0], factors.y * column_scales[0]};
        partial.await();
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          float4 part = partial[octet];
          if (kSwapped) scale_tokens(part, columns_vary ? column_pair(octet) : ones);
          accumulate(sums[pass][octet], part, factors);
        }
        fence_registers(sums[pass]);  // or the next pass starts first, and needs a third set of registers
      }

      if (!(rows_vary && columns_vary) && step == cta.end_step - 1) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const float2 by_row = rows_vary ? ones : row_pair(pass);
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            float4& four = sums[pass][octet];
            four = {four.x * by_row.x, four.y * by_row.x, four.z * by_row.y, four.w * by_row.y};
            if (!columns_vary) scale_tokens(four, column_pair(octet));
          }
        }
      }
      cta.release(cursor.stage);
    }
  }

  // A wgmma covers the 64 adjacent rows of a warpgroup's four warps.
  __device__ static int first_row(int warp, int pass) { return (warp / 4 * kPasses + pass) * 64 + warp % 4 * 16; }

  __device__ static void consume(const Context& cta, int warp, int lane) {
    const TileOrder& tiles = cta.schedule.tiles;
    await_previous_kernel();
    RingCursor cursor;
    for (int index = cta.first_tile; index < tiles.count(); index += cta.schedule.workers) {
      const Tile tile = tiles[index];
      const int channel = tile.strip * kStripChannels;
      float4 sums[kPasses][kOctets] = {};
      if constexpr (kSwapped) {
        const SwappedWriter<Out> output(cta.problem, channel + first_row(warp, 0), tile.token, lane);
        multiply_tile(sums, cta, cursor, warp, lane);
        const auto store = [&](int octet, const float4& total) { output.store(octet * 8, total); };
        if (cta.schedule.splits > 1) return cta.reduce(sums[0], warp, lane, store);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) store(octet, sums[0][octet]);
      } else {
        multiply_tile(sums, cta, cursor, warp, lane);
        store_unswapped<Out>(cta.problem, sums, tile.token + first_row(warp, 0), channel, lane);
      }
    }
  }

  static void launch(const Problem& problem, const Launch& launch) {
    const int block = problem.plain.scales.block_rows;
    require(kSwapped || !varies(problem.plain) || block % kColumns == 0 || block >= problem.n,
            "an unswapped tile must lie within one block of weight scales");
    const int tile_rows = rows(launch.warps);
    const TileOrder tiles(problem, (kSwapped ? tile_rows : kColumns) / kStripChannels, kSwapped ? kColumns : tile_rows);
    launch_pipeline<Scaled>(problem, launch, tiles,
                            scales_offset(launch.warps) + (kColumns + tile_rows) * sizeof(float));
  }
};

template <typename Codes>
using TensorCoreType = std::conditional_t<std::is_same_v<Codes, PlainE4m3>, e4m3, int8_t>;

template <typename Out, typename Codes, int kTokens, int kMaxWarps>
constexpr Entry swapped() {
  return {Scaled<Out, TensorCoreType<Codes>, true, kTokens, 1, kMaxWarps>::launch, Form::kBytes};
}

// kTokens is the tile's height at kMaxWarps.
template <typename Out, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry unswapped() {
  return {Scaled<Out, TensorCoreType<Codes>, false, kChannels, kTokens / 16 / kMaxWarps, kMaxWarps>::launch,
          Form::kBytes};
}

}  // namespace qlinear::hopper
