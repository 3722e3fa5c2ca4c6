// The streaming kernel: mma.sync with the weights as the A operand. It serves decode.
//
// A CTA owns a few strips of channels and all of K. Its warps take the steps of K in turn, each through a
// private ring in shared memory, so nothing synchronizes them until they add up their sums at the end.
// Scales go on the fp32 sums of each group, or on FP4 codes, so no weight is ever rounded. 8-bit activations are
// multiplied as 16-bit floats, which hold their codes exactly, or by stream8 as int8.
#pragma once

#include "common/launch.cuh"
#include "sm80/stream_input.cuh"
#include "sm80/stream_step.cuh"

namespace qlinear::stream {

template <typename T, typename Codes_, Form kForm, int kChannels, int kTokens_, int kMaxWarps_, int kGroups_,
          int kStages_ = kDenseStages>
struct Config {
  using Element = T;
  using Codes = Codes_;
  static constexpr bool kFused = kForm == Form::kRaw;
  using Streamed = StreamedInput<std::conditional_t<kForm == Form::kShuffled, int8_t, T>, kTokens_>;
  using Input = std::conditional_t<kFused, QuantizedInput<T, kTokens_>,
                                   std::conditional_t<kForm == Form::kUnordered, GatheredInput<T, kTokens_>, Streamed>>;
  using Factor = typename Input::Factor;
  static constexpr int kGroups = kGroups_;  // per step
  static constexpr int kStages = kStages_;
  static constexpr int kStrips = kChannels / kStripChannels;
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = (kTokens + 7) / 8;  // mma.sync takes 8 tokens at a time
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr int kWriters = kStrips * kOctets;  // warps, with 16 channels by 8 tokens each
  static constexpr int kCodeBytes = kStrips * Codes::kBlockBytes;
  // Small tiles keep to half an SM's registers at any warp count, so that the next kernel fits beside them.
  static constexpr bool kIsLean = kIsFp4<Codes> || (std::is_same_v<Codes, Int4> && kGroups == 1);
  static constexpr int kResidents = kHopperCode && kIsLean && kStrips <= 2 && kOctets == 1 ? 2 : 1;
  static_assert(kGroups > 0 && kSlices % kGroups == 0, "a group must be whole slices, or its last columns are dropped");
  static_assert(Codes::kTiled || kGroups == 1, "a plain weight's stage holds one scale for each channel");
  static_assert(kWriters * 32 * sizeof(float4) <= 2 * kCodeBytes, "a warp's sums must fit in its ring");
  static_assert(!kFused || kOctets == 1, "QuantizedInput gives scales for one octet");
};

// The main loop, once the ring is filled.
template <typename C>
__device__ inline void multiply_steps(float4 (&sums)[C::kStrips][C::kOctets], const WarpRing<C>& ring,
                                      typename C::Input& input) {
  using Codes = typename C::Codes;
  const TiledWeight& weight = ring.problem.tiled;
  const int lane = ring.place.lane;
  const typename Activations<C>::Offsets x_offsets(ring.shape.x_offset, ring.place.rows, lane);
  const RecordReader reader(weight, lane);
  ring.drain(input, [&](uint8_t* stage) {
    const float2 token_scales = input.prepare(stage);
    const Activations<C> x(stage, x_offsets);
    Codes codes[C::kStrips];
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip)
      ring.weights.load(codes[strip], stage + strip * Codes::kBlockBytes);
    if constexpr (kIsFp4<Codes>) multiply_fp4_step<C>(sums, stage, codes, x, reader);
    else if constexpr (sizeof(typename C::Factor) == 1) multiply_int8_step<C>(sums, stage, codes, x, weight, reader);
    else multiply_step<C>(sums, stage, codes, x, token_scales, weight, reader, lane);
  });
}

// Only the few warps that write y load these, and only at the end, which saves the others' instructions and registers.
template <typename C>
__device__ inline void prefetch_for_epilogue(const Problem& problem, Tile tile, unsigned lane) {
  const int channel = min(tile.strip * kStripChannels + lane * 8, problem.n - 1);
  if (lane * 8 >= C::kStrips * kStripChannels) return;
  if (problem.bias != nullptr)
    prefetch_line(static_cast<const uint8_t*>(problem.bias) + channel * size_of(problem.bias_type));
  if (kIsFp4<typename C::Codes>)
    prefetch_line(static_cast<const float*>(problem.tiled.channels) + tile.expert_strip * kStripChannels + channel);
}

constexpr int kSumsStored = 1;  // a hardware barrier

struct Schedule {
  int lone_tiles;  // all of them, if they form one row and so need no more than their index; else 0
  int warps;
  RingShape ring;
  TileOrder tiles;
};

template <typename C>
__global__ void __launch_bounds__(C::kMaxWarps * 32, C::kResidents)
    kernel(const __grid_constant__ Schedule schedule, const __grid_constant__ Problem problem) {
  using T = typename C::Element;
  const RingShape& shape = schedule.ring;
  const TileOrder& tiles = schedule.tiles;
  Tile tile{int(blockIdx.x) * C::kStrips, 0, 0, problem.m};
  if (blockIdx.x < schedule.lone_tiles) {
    release_next_kernel();
  } else {
    if (!tiles.awaits_list) release_next_kernel();
    if (blockIdx.x >= tiles.most()) return hold_place();
    if (tiles.is_routed() && !tiles.await_list(blockIdx.x)) return;
    tile = tiles[blockIdx.x];
  }

  // Set-up: ask for the first weights while the previous kernel is still running.
  uint8_t* const shared = shared_memory();
  const unsigned lane = threadIdx.x % 32;
  const int warp = kept_uniform(threadIdx.x / 32), warps = schedule.warps;
  const int rows = min(C::kTokens, tile.end - tile.token);
  const Place place{tile.token, rows, warp, warps, lane};
  const WarpRing<C> ring(problem, shape, shared, tile, place);
  ring.start();
  typename C::Input input(problem, shape, shared, place);
  await_previous_kernel();
  ring.fill(input);
  if (warp == 0) prefetch_token_scales(problem, tile.token), prefetch_for_epilogue<C>(problem, tile, lane);
  float4 sums[C::kStrips][C::kOctets] = {};
  multiply_steps<C>(sums, ring, input);

  // Epilogue: add the warps' sums, always in the same order.
  const auto slot = [&](int of_warp, int strip, int octet) -> float4& {
    return reinterpret_cast<float4*>(shared + of_warp * shape.warp_bytes)[(octet * C::kStrips + strip) * 32 + lane];
  };
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) slot(warp, strip, octet) = sums[strip][octet];
  }
  if (warp >= C::kWriters) return arrive_at(kSumsStored, warps);
  const int strip = unsigned(warp) % C::kStrips, octet = unsigned(warp) / C::kStrips;
  const int channel = (tile.strip + strip) * kStripChannels + lane / 4 * 2;
  const OutputFactor<C> factors[] = {{problem, tile.expert_strip, channel}, {problem, tile.expert_strip, channel + 1}};
  const OutputWriter<T> output(problem, tile.strip + strip, tile.token + 8 * octet, lane);
  const auto target = output.rows(tile.token + rows);
  const float2 token_scales = output.token_scales();
  wait_at(kSumsStored, warps);

  float4 total = {};
#pragma unroll
  for (int first = 0; first < C::kMaxWarps; first += 4) {
    if (first > 0 && first >= warps) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) accumulate(total, slot(first + i, strip, octet));
  }
  scale_tokens(total, token_scales);
  Pair<T> pairs[2];
  output.template round_scaled<1>(pairs, {total}, {factors[0].value(), factors[1].value()});
  output.store(target, pairs);
}

template <typename C>
RingShape ring_shape(const Problem& problem, int stages, bool reads_once) {
  const int group_bytes = C::Codes::kTiled ? problem.tiled.block_group_bytes() : kPlainRecordBytes;
  const int x_offset = C::kCodeBytes + round_up(C::kStrips * group_bytes, 128);
  const int stage_bytes = x_offset + C::Input::stage_bytes(std::min(problem.m, C::kTokens));
  return {x_offset, stage_bytes, stages * stage_bytes, group_bytes,
          reads_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL};
}

template <typename C>
int shared_bytes(const Problem& problem, const RingShape& shape, int warps) {
  return warps * shape.warp_bytes + C::Input::own_bytes(problem, warps);
}

template <typename C>
void launch_config(const Problem& problem, const Launch& launch) {
  require(launch.warps % 4 == 0 && launch.warps >= C::kWriters && launch.warps <= C::kMaxWarps &&
              launch.splits * launch.teams == 1,
          "bad launch of the stream kernel");
  const Scope scope = problem.rule.scope;
  require(C::kFused ? problem.rule.type != DType::kNone && scope != Scope::kTensor &&
                          (C::kTokens == 1 || scope != Scope::kToken)
                    : problem.x.scales.step_stride == 0,
          "the stream kernel cannot serve this kind of activation scale");
  require(!C::Codes::kTiled || problem.tiled.groups_per_step == C::kGroups,
          "the stream kernel cannot take groups of this size");
  const TileOrder tiles(problem, C::kStrips, C::kTokens);
  const RingShape shape = ring_shape<C>(problem, C::kStages, tiles.weights_read_once);
  const Schedule schedule{tiles.token_tiles == 1 && !tiles.is_routed() ? tiles.most() : 0, launch.warps, shape, tiles};
  const Grid grid{tiles.most(), launch.warps * 32, shared_bytes<C>(problem, shape, launch.warps)};
  if (launch.rehearsal) return launch.rehearsal->record(C::kStages, grid.shared_bytes);
  launch_kernel<kernel<C>>(spread_evenly(grid, launch.residents, launch.traits), launch.device, launch.stream, schedule,
                           problem);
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

template <typename T, typename Codes, Form kForm, int kChannels, int kTokens, int kMaxWarps>
void launch_form(const Problem& problem, const Launch& launch) {
  if constexpr (kForm == Form::kShuffled) {
    require_byte_operands(problem);
    require(problem.x.type == DType::kInt8, "this stream kernel needs int8 activations");
    launch_config<Config<T, Codes, kForm, kChannels, kTokens, kMaxWarps, /*kGroups=*/1>>(problem, launch);
  } else {
    require(kForm != Form::kUnordered || launch.rehearsal ||
                (problem.order.sources && problem.x.columns <= problem.steps * kStepColumns),
            "this stream kernel needs an order of columns");
    with_groups<Codes>(problem, [&](auto groups) {
      launch_config<Config<T, Codes, kForm, kChannels, kTokens, kMaxWarps, groups>>(problem, launch);
    });
  }
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry stream() {
  return {launch_form<T, Codes, Form::kWide, kChannels, kTokens, kMaxWarps>, Form::kWide};
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry stream8() {
  return {launch_form<T, Codes, Form::kShuffled, kChannels, kTokens, kMaxWarps>, Form::kShuffled};
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry fused() {
  return {launch_form<T, Codes, Form::kRaw, kChannels, kTokens, kMaxWarps>, Form::kRaw};
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry gathered() {
  return {launch_form<T, Codes, Form::kUnordered, kChannels, kTokens, kMaxWarps>, Form::kUnordered};
}

}  // namespace qlinear::stream
