// The stages, producers and output of the Hopper kernels that read tiled weights.
//
// The weights are the A operand (swap-AB), so they are converted in registers and tokens pad to 8 rather
// than 64. Every consumer warp owns one strip of channels, for all the tokens of the tile.
#pragma once

#include "common/codes.cuh"
#include "sm90/mma.cuh"
#include "sm90/pipeline.cuh"

namespace qlinear::hopper {

// A stage is [x | codes | groups]. x is kBoxes boxes of kTokens rows by 128 bytes.
template <typename Codes, int kTokens, int kBoxes, int kGranule_ = 0>
struct TiledBody {
  static constexpr int kGranule = kGranule_;
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kFours = kOctets;
  static constexpr int kArrivals = 2;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kScratchBytes = 0;
  using Outbox = hopper::Outbox<kTokens, kOutboxWarps * kStripChannels>;
  static constexpr int kBoxBytes = kTokens * kSwizzleBytes;
  static constexpr int kCodesOffset = kBoxes * kBoxBytes;

  __host__ __device__ static int groups_offset(int warps) { return kCodesOffset + warps * Codes::kBlockBytes; }

  __device__ static void produce_weights(const Context& cta, const Boxes&) {
    if (!cute::elect_one_sync()) return;
    const TiledWeight& weight = cta.problem.tiled;
    const CacheHint hint = cta.weight_hint();
    cta.produce(/*constant=*/true, [&](Tile tile) {
      const int strips = min(cta.schedule.warps, cta.problem.strips - tile.strip);
      const int first = tile.expert_strip + tile.strip;
      const int code_bytes = strips * Codes::kBlockBytes, group_bytes = strips * weight.block_group_bytes();
      return [=, &cta, &weight](int step, uint8_t* stage, Barrier& full) {
        full.arrive_and_expect_tx(code_bytes + group_bytes);
        copy_bulk(stage + kCodesOffset, weight.codes_at(step, first), code_bytes, full, hint);
        copy_bulk(stage + groups_offset(cta.schedule.warps), weight.groups_at(step, first), group_bytes, full, hint);
      };
    });
  }

  __device__ static void produce_activations(const Context& cta, const Boxes& x) {
    if (!cute::elect_one_sync()) return;
    cta.produce(/*constant=*/false, [&](Tile tile) {
      // An expert's tile comes a granule at a time, and so without the rows that it leaves out.
      const int runs = kGranule != 0 && cta.schedule.tiles.is_routed()
                           ? (tile.end - tile.token + kGranule - 1) / max(kGranule, 1)
                           : 1;
      return [token = tile.token, runs, map = x.map_at(tile.token), bytes = runs * x.bytes_at(tile.token)](
                 int step, uint8_t* stage, Barrier& full) {
        full.arrive_and_expect_tx(kBoxes * bytes);
#pragma unroll 1
        for (int run = 0; run < runs; ++run, stage += kGranule * kSwizzleBytes) {
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            copy_box(stage + box * kBoxBytes, map, step * kStepColumns + box * kStepColumns / kBoxes,
                     token + run * kGranule, full);
          }
        }
      };
    });
  }

  // Writes a warp's strip of the tile, through the outbox if the launch has one.
  template <bool kHasOutbox, typename T, int kUsed>
  __device__ static void write(const Context& cta, const OutputWriter<T>& output, const float4 (&sums)[kUsed],
                               float2 factors, int index, int warp, int lane) {
    Pair<T> pairs[2 * kUsed];
    output.round(pairs, sums, factors);
    if (!kHasOutbox || !cta.schedule.uses_outbox)
      return output.store(output.rows(cta.schedule.tiles.end_of(index)), pairs);
    Outbox::fill(warp, [&] {
#pragma unroll
      for (int i = 0; i < 2 * kUsed; ++i) {
        const int own = Outbox::position(lane % 4 * 2 + i % 2, warp * kStripChannels + lane / 4 * 2);
        *reinterpret_cast<Pair<T>*>(cta.scratch() + own + Outbox::position(i / 2 * 8, 0)) = pairs[i];
      }
    });
  }

  template <typename Body>
  static void launch(const Problem& problem, const Launch& launch) {
    require(problem.x.scales.step_stride == 0, "tiled weights cannot take activation scales that change along K");
    const int stage_bytes = groups_offset(launch.warps) + launch.warps * problem.tiled.block_group_bytes();
    launch_pipeline<Body>(problem, launch, TileOrder(problem, launch.warps, kTokens), stage_bytes);
  }
};

}  // namespace qlinear::hopper
