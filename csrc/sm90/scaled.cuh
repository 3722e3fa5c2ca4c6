// W8A8 and scaled_mm: both operands are plain 8-bit matrices, which TMA feeds straight to wgmma.
//
// One operand supplies the tile's rows (wgmma's A, 16 for each warp) and the other its columns (B). Swapped,
// the weights are the rows, so tokens pad to 8 rather than 64; unswapped, the tokens are,
// so a block of weights has one scale for a whole tile and scaling costs one instruction per sum.
// Either way scales are applied in the same order, so both give the same bits.
#pragma once

#include <numeric>

#include "common/async_copy.cuh"
#include "sm90/mma.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/scaled_epilogue.cuh"

namespace qlinear::hopper {

// Which operand a tile's rows come from. Swap-AB gives them to the weight.
enum class Side { kWeight, kActivations };

// A stage is [columns | rows | column scales | row scales]. A warp takes kPasses sets of 16 rows in turn.
template <typename Out, typename X, Side kRows, int kColumns, int kPasses, int kMaxWarps_>
struct Scaled {
  static constexpr bool kSwapped = kRows == Side::kWeight;
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr int kOctets = kColumns / 8;
  static constexpr Share kShare = kPasses * kColumns > 128 ? kWhole : kColumns >= 96 ? kThreeQuarters : kAsNeeded;
  static constexpr int kFours = kPasses * kOctets;
  // Each producer's lanes arrive when their scales have, and one also as it announces the box. Those asynchronous
  // arrivals could overtake a bare announcement, and complete the stage too early.
  static constexpr int kArrivals = 2 * (32 + 1);
  static constexpr int kGranule = 0;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kScratchBytes = kSwapped ? 0 : Transposer::kBytes;
  using Outbox = hopper::Outbox<kMaxWarps * 16 * kPasses, kColumns>;
  static constexpr bool kHasOutbox = kShare != kAsNeeded && sizeof(Out) == 2;
  static constexpr bool kMayBeRouted = sizeof(Out) == 2;  // only scaled_mm writes float32, and it would spill
  static constexpr int kRowsOffset = kColumns * kSwizzleBytes;
  // Unswapped, this many columns never straddle two blocks of weights, and so share a scale at each step.
  static constexpr int kRun = std::gcd(kColumns, 128);

  __host__ __device__ static constexpr int rows(int warps) { return warps * 16 * kPasses; }
  __host__ __device__ static int scales_offset(int warps) { return kRowsOffset + rows(warps) * kSwizzleBytes; }

  // Scales that change along K come with every step. The others come with each team's last, and apply to the whole sum.
  __host__ __device__ static bool varies(const Operand& operand) { return operand.scales.step_stride != 0; }

  // Scales come by cp.async, which unlike TMA takes any stride and spreads a block's scale over its rows.
  template <Side kSide>
  __device__ static void produce(const Context& cta, const Boxes& boxes) {
    constexpr bool kIsWeight = kSide == Side::kWeight, kIsRows = kSide == kRows;
    constexpr int kPerLane = ((kIsRows ? rows(kMaxWarps) : kColumns) + 31) / 32;
    const Operand& operand = kIsWeight ? cta.problem.plain : cta.problem.x;
    const int lane = threadIdx.x % 32, count = kIsRows ? rows(cta.schedule.warps) : kColumns;
    const int scales_at = kept(scales_offset(cta.schedule.warps) + ((kIsRows ? kColumns : 0) + lane) * sizeof(float));
    const bool vary = varies(operand), by_run = vary && !kSwapped && !kIsRows;
    const int scale_count = by_run ? kColumns / kRun : count, from_lane = kept(scale_count - lane);
    const int first_scaled_step = vary ? 0 : cta.first_step + cta.steps - cta.teams,
              stride = kept(operand.scales.step_stride);
    const CacheHint hint = kIsWeight ? cta.weight_hint() : CacheHint::EVICT_NORMAL;

    cta.produce(/*constant=*/kIsWeight && cta.problem.weight_is_constant, [&](Tile tile) {
      const int first = kIsWeight ? (tile.expert_strip + tile.strip) * kStripChannels : tile.token;
      const CUtensorMap* const map = boxes.map_at(first);
      const int bytes = boxes.bytes_at(first);
      const float* source = operand.scales.at(first, cta.first_step);
      int offsets[kPerLane];  // found once per tile: at every step, this would starve the consumers
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (i == 2 && scale_count <= 64) break;
        const int row = first + (lane + 32 * i) * (by_run ? kRun : 1);
        offsets[i] = operand.scales.at(min(row, operand.rows - 1), cta.first_step) - source;
      }

      return [=](int step, uint8_t* stage, Barrier& full) mutable {
        if (cute::elect_one_sync()) {
          full.arrive_and_expect_tx(bytes);
          copy_box(stage + (kIsRows ? kRowsOffset : 0), map, step * kStepColumns, first, full, hint);
        }
        if (step >= first_scaled_step) {
#pragma unroll
          for (int i = 0; i < kPerLane; ++i) {
            if (i == 2 && scale_count <= 64) break;
            if (32 * i < from_lane)
              copy_float_async(reinterpret_cast<float*>(stage + scales_at) + 32 * i, source + offsets[i]);
          }
          source += stride;
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
      };
    });
    cute::cp_async_wait<0>();  // a thread must outlive its copies
  }
  __device__ static void produce_weights(const Context& cta, const Boxes& boxes) { produce<Side::kWeight>(cta, boxes); }
  __device__ static void produce_activations(const Context& cta, const Boxes& boxes) {
    produce<Side::kActivations>(cta, boxes);
  }

  // A lane's view of the scales in one stage.
  struct StageScales {
    const float *columns, *rows;  // the lane's first of each

    __device__ float2 of_columns(int octet) const { return reinterpret_cast<const float2*>(columns)[octet * 4]; }
    __device__ float2 of_rows(int pass) const { return {rows[64 * pass], rows[64 * pass + 8]}; }
  };

  // What multiplies one pass's sums at one step. Scales that do not vary count as 1 here.
  struct Factors {
    float2 by_row[kSwapped ? 1 : kColumns / kRun];
    float2 by_column[kSwapped ? kOctets : 1];

    __device__ Factors(const StageScales& scales, bool rows_vary, bool columns_vary, int pass) {
      const float2 ones = {1.0f, 1.0f}, own = rows_vary ? scales.of_rows(pass) : ones;
      if constexpr (kSwapped) {
        by_row[0] = own;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) by_column[octet] = columns_vary ? scales.of_columns(octet) : ones;
      } else {
#pragma unroll
        for (int run = 0; run < kColumns / kRun; ++run) {
          const float shared = columns_vary ? scales.columns[run] : 1.0f;
          by_row[run] = {own.x * shared, own.y * shared};
        }
      }
    }

    __device__ void add(float4& total, float4 part, int octet) const {
      if constexpr (kSwapped) {
        const float2 rows = by_row[0], columns = by_column[octet];
        total = {fmaf(part.x, rows.x * columns.x, total.x), fmaf(part.y, rows.x * columns.y, total.y),
                 fmaf(part.z, rows.y * columns.x, total.z), fmaf(part.w, rows.y * columns.y, total.w)};
      } else {
        accumulate(total, part, by_row[octet * 8 / kRun]);
      }
    }
  };

  __device__ static void multiply_tile(float4 (&sums)[kPasses][kOctets], const Context& cta, RingCursor& cursor,
                                       int warp, int lane) {
    const bool rows_vary = varies(kSwapped ? cta.problem.plain : cta.problem.x);
    const bool columns_vary = varies(kSwapped ? cta.problem.x : cta.problem.plain);
    const int all_at = scales_offset(cta.schedule.warps);
    const int columns_at = kept(all_at + (columns_vary && !kSwapped ? 0 : lane % 4 * sizeof(float2)));
    const int rows_at = kept(all_at + (kColumns + first_row(warp, 0) + lane / 4) * sizeof(float));
    const auto scales_in = [&](RingCursor at) {
      return StageScales{reinterpret_cast<const float*>(cta.stage(at) + columns_at),
                         reinterpret_cast<const float*>(cta.stage(at) + rows_at)};
    };

    RingCursor current;
    int steps_left = cta.own_steps();
    cta.await(cursor);
#pragma unroll 1
    do {
      current = cursor;
      cta.advance(cursor);
      --steps_left;
      const uint64_t a = cta.descriptor(current, kRowsOffset + first_row(warp / 4 * 4, 0) * kSwizzleBytes);
      const uint64_t b = cta.descriptor(current);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        StepSums<X, kOctets> partial;
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < 4; ++j)
          mma<X>(partial.values, a + (pass * 64 * kSwizzleBytes + j * 32) / 16, b + j * 32 / 16, /*accumulate=*/j > 0);
        cute::warpgroup_commit_batch();

        // Whatever can be done while the wgmmas run is done now. The last stage is kept for its scales.
        const Factors factors(scales_in(current), rows_vary, columns_vary, pass);
        const bool moves_on = pass == kPasses - 1 && steps_left > 0;
        const bool next_is_ready = pass == kPasses - 1 && cta.is_ready(cursor);
        cute::warpgroup_wait<0>();
        fence_registers(partial.values);
        if (moves_on) cta.release(current.stage);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) factors.add(sums[pass][octet], partial[octet], octet);
        fence_registers(sums[pass]);  // or the next pass starts first, and needs a third set of registers
        if (moves_on && !next_is_ready) cta.await(cursor);
      }
    } while (steps_left > 0);

    if (!rows_vary || !columns_vary) {
      const StageScales scales = scales_in(current);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const float2 by_row = rows_vary ? float2{1.0f, 1.0f} : scales.of_rows(pass);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          float4& four = sums[pass][octet];
          if (kSwapped && !columns_vary) scale_tokens(four, scales.of_columns(octet));
          four = {four.x * by_row.x, four.y * by_row.x, four.z * by_row.y, four.w * by_row.y};
          if (!kSwapped && !columns_vary) scale_tokens(four, scales.of_columns(octet));
        }
      }
    }
    cta.release(current.stage);
  }

  // A wgmma covers the 64 adjacent rows of a warpgroup's four warps.
  __device__ static int first_row(int warp, int pass) { return (warp / 4 * kPasses + pass) * 64 + warp % 4 * 16; }

  __device__ static void consume(const Context& cta, int warp, int lane) {
    const TileOrder& tiles = cta.schedule.tiles;
    await_previous_kernel();
    RingCursor cursor = cta.first_stage();
    for (int index = cta.first_tile; index < (kMayBeRouted ? tiles.count() : tiles.most());
         index += cta.schedule.workers) {
      float4 sums[kPasses][kOctets] = {};
      if constexpr (kSwapped) {
        const SwappedWriter<Out> output(cta.problem, tiles[index], first_row(warp, 0), lane);
        multiply_tile(sums, cta, cursor, warp, lane);
        if (!cta.reduce(sums, warp, lane)) return;
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) output.store(octet * 8, sums[0][octet]);
      } else {
        multiply_tile(sums, cta, cursor, warp, lane);
        if (!cta.reduce(sums, warp, lane)) return;
        // Found again here, and the tile at each use, since the main loop leaves no register to hold them.
        const int row = first_row(kept_uniform(threadIdx.x / 32) - cta.team * cta.schedule.warps, 0),
                  lane = kept(threadIdx.x % 32);
        const auto this_tile = [&] { return kMayBeRouted ? tiles[index] : tiles.dense(index); };
        if (has_channel_terms(cta.problem)) add_channel_terms(cta.problem, sums, this_tile(), row, lane);
        if constexpr (kHasOutbox) {
          if (cta.schedule.uses_outbox) {
            Outbox::fill(warp, [&] { post_unswapped<Out, Outbox>(cta.scratch(), sums, row, lane); });
            continue;
          }
        }
        const Transposer transposer(cta.scratch() + warp * kScratchBytes, lane);
        store_unswapped<Out>(cta.problem, sums, transposer, this_tile(), row, lane);
      }
    }
  }

  static void launch(const Problem& problem, const Launch& launch) {
    const int block = problem.plain.scales.block_rows;
    require(kSwapped || !varies(problem.plain) || block % kRun == 0 || block >= problem.n,
            "an unswapped tile cannot take blocks of weight scales of this height");
    const int tile_rows = rows(launch.warps);
    const TileOrder tiles(problem, (kSwapped ? tile_rows : kColumns) / kStripChannels, kSwapped ? kColumns : tile_rows);
    launch_pipeline<Scaled>(problem, launch, tiles,
                            scales_offset(launch.warps) + (kColumns + tile_rows) * sizeof(float));
  }
};

template <typename Out, typename Codes, int kTokens, int kMaxWarps>
constexpr Entry swapped() {
  return {Scaled<Out, TensorCoreType<Codes>, Side::kWeight, kTokens, 1, kMaxWarps>::launch, Form::kBytes};
}

// kTokens is the tile's height at kMaxWarps.
template <typename Out, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry unswapped() {
  return {
      Scaled<Out, TensorCoreType<Codes>, Side::kActivations, kChannels, kTokens / 16 / kMaxWarps, kMaxWarps>::launch,
      Form::kBytes};
}

}  // namespace qlinear::hopper
