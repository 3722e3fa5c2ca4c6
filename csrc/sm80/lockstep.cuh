// What the tiled mma.sync kernels share. They serve batch and prefill wherever wgmma cannot.
//
// The weights are the A operand. Every warp owns a few strips, for all the tokens of the tile and all of K, so no
// weight is converted twice and a sum's order depends on neither the tile nor M. The warps meet once a step, to share
// x. A kernel is this skeleton and a Strip, which turns one strip's codes into sums:
//
//   Element, X, Codes           the types of y, of the tensor cores' operands, and of the stored weight
//   Sums                        a lane's four sums for an octet of tokens
//   kRuns                       a step is converted and multiplied in this many parts
//   kScalesTokens               whether it applies the tokens' scales itself, which then come with every step
//   convert(a, codes, records, run)
//   multiply(sums, a, b, token_scales)
//   write(sums, place)
#pragma once

#include "common/epilogue.cuh"
#include "common/mma.cuh"
#include "common/records.cuh"
#include "common/tiles.cuh"
#include "sm80/lockstep_stage.cuh"

namespace qlinear::lockstep {

// sums += a * b, over a run.
template <typename X, typename Four, int kPieces>
__device__ inline void multiply_run(Four& sums, const Fragment (&a)[2 * kPieces], const uint4 (&b)[kPieces]) {
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    warp_mma<X>(sums, a[2 * i], b[i].x, b[i].y);
    warp_mma<X>(sums, a[2 * i + 1], b[i].z, b[i].w);
  }
}

// A strip's scales and zeros for one step.
struct Records {
  const uint8_t* data;
  const RecordReader& reader;
  const TiledWeight& weight;
  int lane;

  __device__ Records after(int bytes) const { return {data + bytes, reader, weight, lane}; }
  __device__ const uint8_t* of_group(int group) const { return data + group * weight.group_bytes; }
  __device__ float2 plain_scales() const { return reinterpret_cast<const float2*>(data)[lane / 4]; }
};

// Where a lane's strip lies in y.
struct Place {
  const Problem& problem;
  const Tile& tile;
  int strip, lane;

  // Among all the experts' channels. Past the end, it is the last strip's.
  __device__ int stored_channel() const {
    return (tile.expert_strip + min(strip, problem.strips - 1)) * kStripChannels + lane / 4 * 2;
  }

  template <typename T, bool kHasTokenScales = false, int kOctets>
  __device__ void write(const float4 (&sums)[kOctets], float2 factors) const {
    const OutputWriter<T> output(problem, strip, tile.token, lane);
    Pair<T> pairs[2 * kOctets];
    if constexpr (kHasTokenScales) output.round_scaled(pairs, sums, factors);
    else output.round(pairs, sums, factors);
    output.store(output.rows(tile.end), pairs);
  }
};

// A stage is [x | every strip's codes | with a plain weight, room for the tokens' scales | every strip's records].
template <typename Strip_, int kChannels, int kTokens_, int kWarps_>
struct Config {
  using Strip = Strip_;
  using Codes = typename Strip::Codes;
  static constexpr int kTokens = kTokens_, kOctets = kTokens / 8, kWarps = kWarps_;
  static constexpr int kTileStrips = kChannels / kStripChannels, kStrips = kTileStrips / kWarps;
  static constexpr int kPieces = 2 * sizeof(typename Strip::X) / Strip::kRuns;  // of x, for an octet and a run
  static constexpr Columns kColumns =
      Codes::kTiled || sizeof(typename Strip::X) == 1 ? Columns::kStandard : Columns::kAdjacent;
  using Inputs = InputRows<typename Strip::X, kColumns, kTokens, kWarps>;
  using Weights =
      std::conditional_t<Codes::kTiled, TiledStrips<Codes, kColumns, kStrips>, PlainStrips<Codes, kColumns, kStrips>>;

  static constexpr int kTokenScalesOffset = Inputs::kBytes + kTileStrips * Codes::kBlockBytes;
  static constexpr int kRecordsOffset =
      kTokenScalesOffset + (Codes::kTiled ? 0 : round_up<int>(kTokens * sizeof(float), 128));
  // As many as fit the GPUs with the least shared memory, unless the records are unusually large.
  static constexpr int kStages = std::clamp((99 << 10) / (kRecordsOffset + kTileStrips * 128), 2, 6);
  static constexpr int kGranuleOctets = kStrips * kOctets > 8 ? 4 : kOctets;
};

// Fills the ring's stages with one step after another. Past the last, it copies nothing.
template <typename C>
struct Fetcher {
  const Problem& problem;
  typename C::Inputs inputs;
  typename C::Weights weights;
  int token;  // whose scale this thread copies, or -1
  int step = 0;

  __device__ void fetch(uint8_t* stage) {
    weights.copy(stage), inputs.copy(stage);
    if (const Scales& scales = problem.x.scales; C::Strip::kScalesTokens && token >= 0 && step < problem.steps) {
      copy_float_async(reinterpret_cast<float*>(stage + C::kTokenScalesOffset) + threadIdx.x,
                       scales.data + token + int64_t(step) * scales.step_stride);
    }
    cute::cp_async_fence();
    ++step;
    inputs.advance(step < problem.steps), weights.advance(step, step < problem.steps);
  }
};

// Multiplies the `full` stage, and meanwhile asks for the `empty` one's next step.
template <typename C>
__device__ inline void multiply_step(typename C::Strip::Sums (&sums)[C::kStrips][C::kOctets],
                                     typename C::Strip (&strips)[C::kStrips], Fetcher<C>& fetcher, Records records,
                                     int tokens, const uint8_t* full, uint8_t* empty) {
  using Strip = typename C::Strip;
  typename C::Codes codes[C::kStrips];
#pragma unroll
  for (int i = 0; i < C::kStrips; ++i) codes[i] = fetcher.weights.read(full, i);
  const auto* const token_scales = reinterpret_cast<const float2*>(full + C::kTokenScalesOffset) + records.lane % 4;
#pragma unroll
  for (int run = 0; run < Strip::kRuns; ++run) {
    Fragment a[C::kStrips][2 * C::kPieces];
#pragma unroll
    for (int i = 0; i < C::kStrips; ++i)
      strips[i].convert(a[i], codes[i], records.after(i * C::Weights::record_bytes(fetcher.problem)), run);
#pragma unroll
    for (int first = 0; first < C::kOctets; first += C::kGranuleOctets) {
      // The branch skips absent tokens. It also keeps ptxas from loading so far ahead that it spills.
      if ((first == 0 && sizeof(typename Strip::X) == 2) || 8 * first < tokens) {
#pragma unroll
        for (int octet = first; octet < first + C::kGranuleOctets; ++octet) {
          uint4 b[C::kPieces];
#pragma unroll
          for (int i = 0; i < C::kPieces; ++i) b[i] = fetcher.inputs.read(full, octet, run * C::kPieces + i);
          if (run == 0 && octet == min(C::kOctets / 2, 2)) fetcher.fetch(empty);  // behind the first products
          const float2 scales = Strip::kScalesTokens ? token_scales[4 * octet] : float2{};
#pragma unroll
          for (int i = 0; i < C::kStrips; ++i) strips[i].multiply(sums[i][octet], a[i], b, scales);
        }
      }
    }
  }
}

template <typename C>
__device__ inline void multiply_tile(const Problem& problem, const Tile& tile, uint8_t* shared, int stage_bytes) {
  using Strip = typename C::Strip;
  const int lane = threadIdx.x % 32, own = kept_uniform(threadIdx.x / 32) * C::kStrips;
  const auto place = [&](int strip) { return Place{problem, tile, tile.strip + own + strip, lane}; };
  Strip strips[C::kStrips];
#pragma unroll
  for (int i = 0; i < C::kStrips; ++i) strips[i] = Strip(place(i));
  const WarpSlots slots{C::Inputs::kBytes + own * C::Codes::kBlockBytes,
                        C::kRecordsOffset + own * C::Weights::record_bytes(problem)};
  const int token = tile.token + threadIdx.x;
  Fetcher<C> fetcher{problem,
                     {problem.x, tile, lane},
                     {problem, tile, tile.strip + own, slots, lane},
                     threadIdx.x < C::kTokens && token < tile.end ? token : -1};
  await_previous_kernel();
  const int last = (C::kStages - 1) * stage_bytes;
#pragma unroll 1
  for (int stage = 0; stage < last; stage += stage_bytes) fetcher.fetch(shared + stage);

  const int tokens = kept_uniform(tile.end - tile.token);
  const RecordReader reader(problem.tiled, lane, slots.records);
  typename Strip::Sums sums[C::kStrips][C::kOctets] = {};
#pragma unroll 1
  for (int left = problem.steps, full = 0, empty = last; left > 0; --left) {
    cute::cp_async_wait<C::kStages - 2>();
    __syncthreads();
    const Records records{shared + full + (C::Codes::kTiled ? 0 : slots.records), reader, problem.tiled, lane};
    multiply_step<C>(sums, strips, fetcher, records, tokens, shared + full, shared + empty);
    empty = full, full = full == last ? 0 : full + stage_bytes;
  }
#pragma unroll
  for (int i = 0; i < C::kStrips; ++i) strips[i].write(sums[i], place(i));
}

template <typename C>
__global__ void __launch_bounds__(C::kWarps * 32, 1)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ TileOrder tiles, int stage_bytes) {
  if constexpr (kFp8Code || !std::is_same_v<typename C::Strip::X, e4m3>) {
    uint8_t* const shared = shared_memory();
    if (!tiles.awaits_list) release_next_kernel();
    if (blockIdx.x >= tiles.most()) return hold_place();
    if (tiles.is_routed() && !tiles.await_list(blockIdx.x)) return;
    multiply_tile<C>(problem, tiles[blockIdx.x], shared, stage_bytes);
  }
}

template <typename Strip, int... kSizes>
void launch_strips(const Problem& problem, const Launch& launch) {
  using C = Config<Strip, kSizes...>;
  require(launch.warps == C::kWarps && launch.splits == 1, "bad launch of a lockstep kernel");
  require(launch.traits.fp8 || !std::is_same_v<typename Strip::X, e4m3>, "e4m3 activations need an Ada GPU or newer");
  require(Strip::kScalesTokens || problem.x.scales.step_stride == 0,
          "this kernel cannot take activation scales that change along K");
  const TileOrder tiles(problem, C::kTileStrips, C::kTokens);
  const int stage_bytes = round_up(C::kRecordsOffset + C::kTileStrips * C::Weights::record_bytes(problem), 128);
  const Grid grid{tiles.most(), C::kWarps * 32, C::kStages * stage_bytes};
  if (launch.rehearsal) return launch.rehearsal->record(C::kStages, grid.shared_bytes);
  launch_kernel<kernel<C>>(spread_evenly(grid, launch.residents, launch.traits), launch.device, launch.stream, problem,
                           tiles, stage_bytes);
}

}  // namespace qlinear::lockstep
