// The streaming kernel: mma.sync with the weights as the A operand. It serves decode on Hopper, and every
// M on other GPUs.
//
// A CTA owns a few strips of channels and all of K. Its warps take the steps of K in turn, each through a
// private ring in shared memory, so nothing synchronizes them until they add up their sums at the end.
// Scales go on the fp32 sums of each group, so no weight is ever rounded. 8-bit activations are multiplied
// as 16-bit floats, which hold their codes exactly.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/codes.cuh"
#include "common/epilogue.cuh"
#include "common/launch.cuh"
#include "sm80/stream_quantizer.cuh"

namespace qlinear::stream {

template <typename T, typename Codes_, bool kFused_, int kChannels, int kTokens_, int kMaxWarps_, int kGroups_>
struct Config {
  using Element = T;
  using Codes = Codes_;
  static constexpr bool kFused = kFused_;   // whether it quantizes x itself
  static constexpr int kGroups = kGroups_;  // per step
  static constexpr int kStrips = kChannels / kStripChannels;
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = (kTokens + 7) / 8;  // mma.sync takes 8 tokens at a time
  static constexpr int kMaxWarps = kMaxWarps_;
  static constexpr int kCodeBytes = kStrips * Codes::kBlockBytes;
  // Small tiles keep to half an SM's registers at any warp count, so that the next kernel fits beside them.
  static constexpr int kResidents = std::is_same_v<Codes, Int4> && kStrips <= 2 && kOctets == 1 && kGroups == 1 ? 2 : 1;
  static_assert(kStrips * kOctets * 32 * sizeof(float4) <= 2 * kCodeBytes, "a warp's sums must fit in its ring");
  static_assert(kStrips <= 4, "every strip needs a warp to write it");
  static_assert(!kFused || kOctets == 1, "QuantizedInput keeps at most 8 rows");
};

template <typename T>
__device__ inline void mma(float4& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  using Op = std::conditional_t<kIsBf16<T>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
  Op::fma(sums.x, sums.y, sums.z, sums.w, a[0], a[1], a[2], a[3], b0, b1, sums.x, sums.y, sums.z, sums.w);
}

// The B fragments of two slices, 2 * pair and the next, for 8 tokens. Absent tokens repeat the last one.
template <typename Codes>
__device__ inline void load_activations(uint32_t (&b)[4], const uint8_t* x, int octet, int pair, int rows, int lane) {
  if constexpr (Codes::kTiled) {
    const int position = x_position(min(octet * 8 + lane % 8, rows - 1), pair * 4 + lane / 8);
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(x + position), b[0], b[1], b[2], b[3]);
  } else {
    const int position = x_position(min(octet * 8 + lane / 4, rows - 1), pair / 2 * 8 + lane % 4 * 2 + pair % 2);
    const uint4 piece = *reinterpret_cast<const uint4*>(x + position);
    b[0] = piece.x, b[1] = piece.y, b[2] = piece.z, b[3] = piece.w;
  }
}

// into += sign * part(strip, octet) * each strip's pair of scales or zeros, with one branch on their type.
template <int kStrips, int kOctets, typename Part>
__device__ inline void add_scaled(float4 (&into)[kStrips][kOctets], Part part, float sign, const uint8_t* factors,
                                  int strip_stride, DType type, int lane) {
  float2 pairs[kStrips];
  const auto load_as = [&](DType known) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      pairs[strip] = load_float_pair(factors + strip * strip_stride, known, lane / 4);
  };
  if (type == DType::kBFloat16) load_as(DType::kBFloat16);
  else if (type == DType::kFloat16) load_as(DType::kFloat16);
  else load_as(DType::kFloat32);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      accumulate(into[strip][octet], part(strip, octet), {sign * pairs[strip].x, sign * pairs[strip].y});
    }
  }
}

// Adds one stage's product to `sums`, in units of Centering::kUnit.
template <typename C>
__device__ inline void multiply_step(float4 (&sums)[C::kStrips][C::kOctets], const uint8_t* stage, const uint8_t* x,
                                     float2 token_scales, const TiledWeight& weight, int rows, int lane) {
  using T = typename C::Element;
  using Codes = typename C::Codes;
  constexpr int kGroupSlices = kSlices / C::kGroups;
  const DType scale_type = Codes::kTiled ? weight.scale_type : DType::kFloat32;
  const DType zero_type = Codes::kTiled ? weight.zero_type : DType::kNone;
  const int strip_stride = Codes::kTiled ? C::kGroups * weight.group_bytes : kStripChannels * sizeof(float);

  Codes codes[C::kStrips];
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) codes[strip].load(stage + strip * Codes::kBlockBytes, lane);

#pragma unroll
  for (int group = 0; group < C::kGroups; ++group) {
    uint32_t b[C::kOctets][kGroupSlices / 2][4];
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
#pragma unroll
      for (int pair = 0; pair < kGroupSlices / 2; ++pair) {
        load_activations<Codes>(b[octet][pair], x, octet, group * kGroupSlices / 2 + pair, rows, lane);
      }
    }
    const auto multiply_slice = [&](float4(&into)[C::kOctets], const Fragment& a, int slice) {
#pragma unroll
      for (int octet = 0; octet < C::kOctets; ++octet) {
        mma<T>(into[octet], a, b[octet][slice / 2][slice % 2 * 2], b[octet][slice / 2][slice % 2 * 2 + 1]);
      }
    };
    const uint8_t* scales = stage + C::kCodeBytes + group * weight.group_bytes;
    const uint8_t* zeros = scales + weight.zeros_offset;

    Centering<T, Codes> centering[C::kStrips];
    if (zero_type == DType::kInt8) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        centering[strip] = Centering<T, Codes>(load_int8_pair(zeros + strip * strip_stride, lane / 4));
      }
    }

    float4 partial[C::kStrips][C::kOctets] = {};
#pragma unroll
    for (int slice = 0; slice < kGroupSlices; ++slice) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        Fragment a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = as_bits(centering[strip](codes[strip], group * kGroupSlices + slice, i));
        multiply_slice(partial[strip], a, slice);
      }
    }

    if (std::is_same_v<Codes, Int4> && !C::kFused && zero_type > DType::kInt8) {
      // A float zero point cannot join the codes exactly, so subtract zero * sum(x) instead.
      const uint32_t unit = as_bits(round_pair<T>(Centering<T, Codes>::kUnit, Centering<T, Codes>::kUnit));
      float4 x_sums[C::kOctets] = {};
#pragma unroll
      for (int slice = 0; slice < kGroupSlices; ++slice) multiply_slice(x_sums, {unit, unit, unit, unit}, slice);
      add_scaled(partial, [&](int, int octet) { return x_sums[octet]; }, -1.0f, zeros, strip_stride, zero_type, lane);
    }
    if constexpr (C::kFused) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) scale_tokens(partial[strip][0], token_scales);
    }
    add_scaled(
        sums, [&](int strip, int octet) { return partial[strip][octet]; }, 1.0f, scales, strip_stride, scale_type,
        lane);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kMaxWarps * 32, C::kResidents)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ TileOrder tiles,
           const __grid_constant__ RingShape shape) {
  using T = typename C::Element;
  uint8_t* const shared = shared_memory();

  // Set-up: fill the ring with weights while the previous kernel is still running.
  release_next_kernel();
  if (blockIdx.x >= tiles.count()) return hold_place();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warps = blockDim.x / 32;
  const Tile tile = tiles[blockIdx.x];
  const int rows = min(C::kTokens, problem.m - tile.token);
  Ledger* const ledgers = reinterpret_cast<Ledger*>(shared + warps * shape.warp_bytes);
  WarpRing<C> ring(problem, shape, shared + warp * shape.warp_bytes, ledgers[warp], tile, rows, warp, warps, lane);
#pragma unroll 1
  for (int stage = 0, step = warp; stage < shape.stages && step < problem.steps; ++stage, step += warps) {
    ring.fetch_weights(stage);
  }
  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0, step = warp; stage < shape.stages; ++stage, step += warps) {
    if (step < problem.steps) ring.fetch_activations(stage);
    ring.commit();
  }
  const OutputWriter<T> output(problem, tile.strip + warp % C::kStrips, tile.token, lane);
  const std::conditional_t<C::kFused, QuantizedInput<T>, StreamedInput> input(
      problem, reinterpret_cast<uint8_t*>(ledgers + warps), ledgers, tile, rows, warp, warps, lane);

  // Main loop.
  float4 sums[C::kStrips][C::kOctets] = {};
  RingCursor cursor;
#pragma unroll 1
  for (int step = warp; step < problem.steps; step += warps, cursor.advance(shape.stages)) {
    uint8_t* const stage = ring.await(cursor);
    if constexpr (C::kFused)
      multiply_step<C>(sums, stage, input.rows_at(step), input.scales_at(step), problem.tiled, rows, lane);
    else multiply_step<C>(sums, stage, stage + shape.x_offset, {}, problem.tiled, rows, lane);
    __syncwarp();
    if (step + shape.stages * warps < problem.steps) {
      ring.fetch_weights(cursor.stage);
      ring.fetch_activations(cursor.stage);
    }
    ring.commit();
  }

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
    constexpr float kFactor = 1 / Centering<T, typename C::Codes>::kUnit;
    output.store(octet * 8, {total}, {kFactor, kFactor});
  }
}

template <typename C>
void launch_config(const Problem& problem, const Launch& launch) {
  require(launch.warps % 4 == 0 && launch.warps <= C::kMaxWarps && launch.splits == 1,
          "bad launch of the stream kernel");
  require(C::kFused ? problem.rule.type != DType::kNone && problem.rule.scope != Scope::kTensor
                    : problem.x.scales.step_stride == 0,
          "the stream kernel cannot serve this kind of activation scale");
  const TileOrder tiles(problem, C::kStrips, C::kTokens);

  RingShape shape;
  const int group_bytes = C::Codes::kTiled ? problem.tiled.block_group_bytes() : kStripChannels * sizeof(float);
  shape.x_offset = C::kCodeBytes + round_up(C::kStrips * group_bytes, 128);
  const int rows = std::min(problem.m, C::kTokens);
  shape.stage_bytes = shape.x_offset + (C::kFused ? 0 : rows * kRowBytes);
  const int input_bytes = C::kFused ? problem.steps * QuantizedInput<typename C::Element>::step_bytes(rows) : 0;
  const int fixed_bytes = launch.warps * sizeof(Ledger) + input_bytes;
  const int budget = device_traits(launch.device).shared_budget(launch.residents) - fixed_bytes;
  const int wanted = std::min(budget / (launch.warps * shape.stage_bytes), ceil_div(problem.steps, launch.warps));
  shape.stages = std::clamp(wanted, 2, kMaxStages);
  shape.warp_bytes = shape.stages * shape.stage_bytes;

  const Grid grid{tiles.count(), launch.warps * 32, launch.warps * shape.warp_bytes + fixed_bytes};
  launch_kernel<kernel<C>>(spread_evenly(grid, launch), launch.device, launch.stream, problem, tiles, shape);
}

template <typename T, typename Codes, bool kFused, int kChannels, int kTokens, int kMaxWarps>
void launch_groups(const Problem& problem, const Launch& launch) {
  if constexpr (Codes::kTiled) {
    if (problem.tiled.groups_per_step == 2)
      return launch_config<Config<T, Codes, kFused, kChannels, kTokens, kMaxWarps, 2>>(problem, launch);
    if (problem.tiled.groups_per_step == 4)
      return launch_config<Config<T, Codes, kFused, kChannels, kTokens, kMaxWarps, 4>>(problem, launch);
  }
  launch_config<Config<T, Codes, kFused, kChannels, kTokens, kMaxWarps, 1>>(problem, launch);
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry stream() {
  return {launch_groups<T, Codes, false, kChannels, kTokens, kMaxWarps>, Form::kWide};
}

template <typename T, typename Codes, int kChannels, int kTokens, int kMaxWarps>
constexpr Entry fused() {
  return {launch_groups<T, Codes, true, kChannels, kTokens, kMaxWarps>, Form::kRaw};
}

}  // namespace qlinear::stream
