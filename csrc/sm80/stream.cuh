// The streaming kernel: mma.sync with the weights as the A operand. It serves decode on Hopper, and every
// M on other GPUs.
//
// A CTA owns a few strips of channels and all of K. Its warps take the steps of K in turn, each through a
// private ring in shared memory, so nothing synchronizes them until they add up their sums at the end.
// Scales go on the fp32 sums of each group, or on FP4 codes, so no weight is ever rounded. 8-bit activations are
// multiplied as 16-bit floats, which hold their codes exactly.
#pragma once

#include "common/launch.cuh"
#include "sm80/stream_input.cuh"
#include "sm80/stream_step.cuh"

namespace qlinear::stream {

// What quantizes x, in a scheme that asks for it.
enum class Quantizer { kSeparate, kFused };

template <typename T, typename Codes_, Quantizer kQuantizer, int kChannels, int kTokens_, int kMaxWarps_, int kGroups_>
struct Config {
  using Element = T;
  using Codes = Codes_;
  static constexpr bool kFused = kQuantizer == Quantizer::kFused;
  using Input = std::conditional_t<kFused, QuantizedInput<T>, StreamedInput<T, kTokens_>>;
  static constexpr int kGroups = kGroups_;  // per step
  static constexpr int kStrips = kChannels / kStripChannels;
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = (kTokens + 7) / 8;  // mma.sync takes 8 tokens at a time
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr int kCodeBytes = kStrips * Codes::kBlockBytes;
  // Small tiles keep to half an SM's registers at any warp count, so that the next kernel fits beside them.
  static constexpr bool kIsLean = kIsFp4<Codes> || (std::is_same_v<Codes, Int4> && !kFused && kGroups == 1);
  static constexpr int kResidents = kHopperCode && kIsLean && kStrips <= 2 && kOctets == 1 ? 2 : 1;
  static_assert(kGroups > 0 && kSlices % kGroups == 0, "a group must be whole slices, or its last columns are dropped");
  static_assert(Codes::kTiled || kGroups == 1, "a plain weight's stage holds one scale for each channel");
  static_assert(kStrips * kOctets * 32 * sizeof(float4) <= 2 * kCodeBytes, "a warp's sums must fit in its ring");
  static_assert(kStrips <= 4, "every strip needs a warp to write it");
  static_assert(!kFused || kOctets == 1, "QuantizedInput keeps at most 8 rows");
};

// The main loop, once the first fetches are under way.
template <typename C>
__device__ inline void multiply_steps(float4 (&sums)[C::kStrips][C::kOctets], const Problem& problem,
                                      const RingShape& shape, WarpRing<C>& ring, typename C::Input& input,
                                      Ledger* ledgers, Place place) {
  const typename Activations<C>::Offsets x_offsets(input.base(), place.rows, place.lane);
  const RecordReader reader(problem.tiled, place.lane);
  if constexpr (C::kFused) input.quantize(ledgers);
  RingCursor cursor;
#pragma unroll 1
  for (int step = place.warp; step < problem.steps; step += place.warps, cursor.advance(shape.stages)) {
    ring.await(cursor);
    const Activations<C> x(input.rows_at(step), x_offsets);
    __syncwarp();
    if (!C::kFused && step + place.warps < problem.steps) input.fetch();
    if constexpr (kIsFp4<typename C::Codes>) multiply_fp4_step<C>(sums, ring.at(cursor.stage), x, reader, place.lane);
    else multiply_step<C>(sums, ring.at(cursor.stage), x, input.scales_at(step), problem.tiled, reader, place.lane);
    __syncwarp();
    ring.fetch_weights(cursor.stage);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kMaxWarps * 32, C::kResidents)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ TileOrder tiles,
           const __grid_constant__ RingShape shape) {
  using T = typename C::Element;
  uint8_t* const shared = shared_memory();

  // Set-up: ask for the first weights while the previous kernel is still running.
  if (!tiles.awaits_list) release_next_kernel();
  if (blockIdx.x >= tiles.most()) return hold_place();
  if (tiles.is_routed() && !tiles.await_list(blockIdx.x)) return;
  const int lane = threadIdx.x % 32, warp = kept_uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  const Tile tile = tiles[blockIdx.x];
  const int rows = min(C::kTokens, tile.end - tile.token);
  Ledger* const ledgers = reinterpret_cast<Ledger*>(shared + warps * shape.warp_bytes);
  WarpRing<C> ring(problem, shape, shared + warp * shape.warp_bytes, ledgers[warp], tile, warp, warps, lane);
  const Place place{tile.token, rows, warp, warps, lane};
  typename C::Input input(problem, shape, shared, place);
  // Only one stage yet: replies reach an SM in order, so x would wait behind them all.
  ring.fetch_weights(0);
  ring.prefetch_weights(shape.stages - 1);
  await_previous_kernel();
  input.fetch();
  ring.fetch_weights(1, shape.stages - 1);
  const OutputWriter<T> output(problem, tile.strip + warp % C::kStrips, tile.token, lane);
  const int channel = (tile.strip + warp % C::kStrips) * kStripChannels + lane / 4 * 2;
  const OutputFactor<C> factors[] = {{problem, tile.expert_strip, channel}, {problem, tile.expert_strip, channel + 1}};
  float4 sums[C::kStrips][C::kOctets] = {};
  multiply_steps<C>(sums, problem, shape, ring, input, ledgers, place);

  // Epilogue: add the warps' sums, always in the same order.
  const auto slot = [&](int of_warp, int strip, int octet) -> float4& {
    return reinterpret_cast<float4*>(shared + of_warp * shape.warp_bytes)[(octet * C::kStrips + strip) * 32 + lane];
  };
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) slot(warp, strip, octet) = sums[strip][octet];
  }
  __syncthreads();
  const int writers = warps / C::kStrips;  // per strip
  if (warp / C::kStrips >= writers || lane % 4 * 2 >= C::kTokens) return;
  for (int octet = warp / C::kStrips; octet * 8 < rows; octet += writers) {
    float4 total = {};
#pragma unroll 1
    for (int first = 0; first < warps; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulate(total, slot(first + i, warp % C::kStrips, octet));
    }
    Pair<T> pairs[2];
    output.template round<1>(pairs, octet * 8, {total}, {factors[0].value(), factors[1].value()});
    output.store(octet * 8, tiles.end_of(blockIdx.x), pairs);
  }
}

template <typename C>
RingShape ring_shape(const Problem& problem, int rows, int stages) {
  const int group_bytes = C::Codes::kTiled ? problem.tiled.block_group_bytes() : kPlainRecordBytes;
  const int stage_bytes = C::kCodeBytes + round_up(C::kStrips * group_bytes, 128);
  return {stages, stage_bytes, stages * stage_bytes, stages * stage_bytes + (C::kFused ? 0 : rows * kRowBytes)};
}

template <typename C>
void launch_config(const Problem& problem, const Launch& launch) {
  require(launch.warps % 4 == 0 && launch.warps <= C::kMaxWarps && launch.splits == 1,
          "bad launch of the stream kernel");
  require(C::kFused ? problem.rule.type != DType::kNone && problem.rule.scope != Scope::kTensor
                    : problem.x.scales.step_stride == 0,
          "the stream kernel cannot serve this kind of activation scale");
  require(!C::Codes::kTiled || problem.tiled.groups_per_step == C::kGroups,
          "the stream kernel cannot take groups of this size");
  const TileOrder tiles(problem, C::kStrips, C::kTokens);

  const int rows = std::min(problem.m, C::kTokens);
  const RingShape empty = ring_shape<C>(problem, rows, /*stages=*/0);
  const int input_bytes = C::kFused ? problem.steps * QuantizedInput<typename C::Element>::step_bytes(rows) : 0;
  const int fixed_bytes = launch.warps * sizeof(Ledger) + input_bytes;
  const int budget = (launch.traits.shared_budget(launch.residents) - fixed_bytes) / launch.warps;
  const int wanted = std::min((budget - empty.warp_bytes) / empty.stage_bytes, ceil_div(problem.steps, launch.warps));
  const RingShape shape = ring_shape<C>(problem, rows, std::clamp(wanted, 2, kMaxStages));

  const Grid grid{tiles.most(), launch.warps * 32, launch.warps * shape.warp_bytes + fixed_bytes};
  if (launch.rehearsal) return launch.rehearsal->record(shape.stages, grid.shared_bytes);
  launch_kernel<kernel<C>>(spread_evenly(grid, launch.residents, launch.traits), launch.device, launch.stream, problem,
                           tiles, shape);
}

// Calls `launch` with the weight's groups per step, as a constant.
template <typename Codes, typename Launcher>
auto with_groups(const Problem& problem, Launcher launch) {
  static_assert(kMaxGroupsPerStep == 4, "every count of groups in a step needs its case here");
  if constexpr (kIsFp4<Codes>) {
    return launch(std::integral_constant<int, Codes::kRecords>{});
  } else {
    if constexpr (Codes::kTiled) {
      if (problem.tiled.groups_per_step == 2) return launch(std::integral_constant<int, 2>{});
      if (problem.tiled.groups_per_step == 4) return launch(std::integral_constant<int, 4>{});
    }
    return launch(std::integral_constant<int, 1>{});
  }
}

template <typename T, typename Codes, Quantizer kQuantizer, int kChannels, int kTokens, int kMaxWarps>
void launch_groups(const Problem& problem, const Launch& launch) {
  with_groups<Codes>(problem, [&](auto groups) {
    launch_config<Config<T, Codes, kQuantizer, kChannels, kTokens, kMaxWarps, groups>>(problem, launch);
  });
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry stream() {
  return {launch_groups<T, Codes, Quantizer::kSeparate, kChannels, kTokens, kMaxWarps>, Form::kWide};
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry fused() {
  return {launch_groups<T, Codes, Quantizer::kFused, kChannels, kTokens, kMaxWarps>, Form::kRaw};
}

}  // namespace qlinear::stream
