// The streaming kernel: mma.sync with the weights as the A operand. It serves decode on Hopper, and every
// M on other GPUs.
//
// A CTA owns a few strips of channels and all of K. Its warps take the steps of K in turn, each through a
// private ring in shared memory, so nothing synchronizes them until they add up their sums at the end.
// Scales go on the fp32 sums of each group, so no weight is ever rounded.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "common/epilogue.cuh"
#include "common/int4.cuh"
#include "common/launch.cuh"
#include "common/tiles.cuh"
#include "sm80/stream_ring.cuh"

namespace qlinear::stream {

template <typename T, int kChannels, int kTokens_, int kMaxWarps_, int kGroups_>
struct Config {
  using Element = T;
  static constexpr int kGroups = kGroups_;  // per step
  static constexpr int kStrips = kChannels / kStripChannels;
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = kTokens / 8;  // mma.sync takes 8 tokens at a time
  static constexpr int kMaxWarps = kMaxWarps_;
  // Small tiles keep to half an SM's registers at any warp count, so that the next kernel fits beside them.
  static constexpr int kResidents = kStrips <= 2 && kOctets == 1 && kGroups == 1 ? 2 : 1;
  static constexpr int kCodeBytes = kStrips * kBlockBytes;
  static_assert(kStrips * kOctets * 32 * sizeof(float4) <= 2 * kCodeBytes, "a warp's sums must fit in its ring");
};

template <typename T>
__device__ inline void mma(float4& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  using Op = std::conditional_t<kIsBf16<T>, cute::SM80_16x8x16_F32BF16BF16F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN>;
  Op::fma(sums.x, sums.y, sums.z, sums.w, a[0], a[1], a[2], a[3], b0, b1, sums.x, sums.y, sums.z, sums.w);
}

// A lane's pair of scales or zeros from each strip's record, with one branch on their type.
template <int kStrips>
__device__ inline void load_float_pairs(float2 (&pairs)[kStrips], const uint8_t* first, int stride, DType type,
                                        int lane) {
  const auto load_as = [&](DType known) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      pairs[strip] = load_float_pair(first + strip * stride, known, lane / 4);
  };
  if (type == DType::kBFloat16) load_as(DType::kBFloat16);
  else if (type == DType::kFloat16) load_as(DType::kFloat16);
  else load_as(DType::kFloat32);
}

// Adds one stage's product to `sums`, in units of Int4Centering::kUnit.
template <typename C>
__device__ inline void multiply_step(float4 (&sums)[C::kStrips][C::kOctets], const uint8_t* stage, const uint8_t* x,
                                     const PackedWeight& weight, int rows, int lane) {
  using T = typename C::Element;
  constexpr int kSlices = kStepColumns / 32 / C::kGroups;  // 32 columns each: one ldmatrix, two words

  uint32_t words[C::kStrips][8];
#pragma unroll
  for (int i = 0; i < 2 * C::kStrips; ++i) {
    reinterpret_cast<uint4*>(words)[i] = reinterpret_cast<const uint4*>(stage)[i * 32 + lane];
  }

#pragma unroll
  for (int group = 0; group < C::kGroups; ++group) {
    uint32_t b[C::kOctets][kSlices][4];
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      const int row = min(octet * 8 + lane % 8, rows - 1);  // absent tokens repeat the last; their sums are dropped
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const auto* piece =
            reinterpret_cast<const cute::uint128_t*>(x + x_position(row, (group * kSlices + slice) * 4 + lane / 8));
        uint32_t (&out)[4] = b[octet][slice];
        cute::SM75_U32x4_LDSM_N::copy(*piece, out[0], out[1], out[2], out[3]);
      }
    }
    const auto multiply_word = [&](float4(&into)[C::kOctets], const Fragment& a, int word) {
#pragma unroll
      for (int octet = 0; octet < C::kOctets; ++octet) {
        mma<T>(into[octet], a, b[octet][word / 2][word % 2 * 2], b[octet][word / 2][word % 2 * 2 + 1]);
      }
    };
    const uint8_t* scales = stage + C::kCodeBytes + group * weight.group_bytes;
    const uint8_t* zeros = scales + weight.zeros_offset;
    const int strip_stride = C::kGroups * weight.group_bytes;

    Int4Centering<T> centering[C::kStrips];
    if (weight.zero_type == DType::kInt8) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        centering[strip] = Int4Centering<T>(load_int8_pair(zeros + strip * strip_stride, lane / 4));
      }
    }

    float4 partial[C::kStrips][C::kOctets] = {};
#pragma unroll
    for (int word = 0; word < 2 * kSlices; ++word) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        Fragment a;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = as_bits(centering[strip](words[strip][group * 2 * kSlices + word], i));
        multiply_word(partial[strip], a, word);
      }
    }

    const auto add_scaled = [&](auto& into, auto part, float sign, const uint8_t* factors, DType type) {
      float2 pairs[C::kStrips];
      load_float_pairs(pairs, factors, strip_stride, type, lane);
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
#pragma unroll
        for (int octet = 0; octet < C::kOctets; ++octet) {
          accumulate(into[strip][octet], part(strip, octet), {sign * pairs[strip].x, sign * pairs[strip].y});
        }
      }
    };
    if (weight.zero_type > DType::kInt8) {
      // A float zero point cannot join the codes exactly, so subtract zero * sum(x) instead.
      const uint32_t unit = as_bits(round_pair<T>(Int4Centering<T>::kUnit, Int4Centering<T>::kUnit));
      float4 x_sums[C::kOctets] = {};
#pragma unroll
      for (int word = 0; word < 2 * kSlices; ++word) multiply_word(x_sums, {unit, unit, unit, unit}, word);
      add_scaled(partial, [&](int, int octet) { return x_sums[octet]; }, -1.0f, zeros, weight.zero_type);
    }
    add_scaled(sums, [&](int strip, int octet) { return partial[strip][octet]; }, 1.0f, scales, weight.scale_type);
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
  const int steps = problem.weight.steps;
  const Tile tile = tiles[blockIdx.x];
  const int rows = min(C::kTokens, problem.m - tile.token);
  WarpRing<C> ring(problem, shape, shared, tile, rows, warp, warps, lane);
#pragma unroll 1
  for (int stage = 0, step = warp; stage < shape.stages && step < steps; ++stage, step += warps)
    ring.fetch_weights(stage);
  await_previous_kernel();
#pragma unroll 1
  for (int stage = 0, step = warp; stage < shape.stages; ++stage, step += warps) {
    if (step < steps) ring.fetch_activations(stage);
    ring.commit();
  }
  const OutputWriter<T> output(problem, tile.strip + warp % C::kStrips, tile.token, lane);

  // Main loop.
  float4 sums[C::kStrips][C::kOctets] = {};
  RingCursor cursor;
#pragma unroll 1
  for (int step = warp; step < steps; step += warps, cursor.advance(shape.stages)) {
    const uint8_t* stage = ring.await(cursor);
    multiply_step<C>(sums, stage, stage + shape.x_offset, problem.weight, rows, lane);
    __syncwarp();
    if (step + shape.stages * warps < steps) {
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
  if (warp / C::kStrips >= writers) return;
  for (int octet = warp / C::kStrips; octet * 8 < rows; octet += writers) {
    float4 total = {};
#pragma unroll 1
    for (int first = 0; first < warps; first += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulate(total, slot(first + i, warp % C::kStrips, octet));
    }
    output.store(octet * 8, total, {1 / Int4Centering<T>::kUnit, 1 / Int4Centering<T>::kUnit});
  }
}

template <typename C>
void launch_config(const Problem& problem, const Launch& launch) {
  static_assert(C::kStrips <= 4, "every strip needs a warp to write it");
  require(launch.warps % 4 == 0 && launch.warps <= C::kMaxWarps && launch.splits == 1,
          "bad launch of the stream kernel");
  const PackedWeight& weight = problem.weight;
  const TileOrder tiles(problem, C::kStrips, C::kTokens);

  RingShape shape;
  shape.x_offset = C::kCodeBytes + ceil_div(C::kStrips * weight.block_group_bytes(), 128) * 128;
  shape.stage_bytes = shape.x_offset + std::min(problem.m, C::kTokens) * kRowBytes;
  const int barrier_bytes = launch.warps * kMaxStages * sizeof(Barrier);
  const int budget = device_traits(launch.device).shared_budget(launch.residents) - barrier_bytes;
  const int wanted = std::min(budget / (launch.warps * shape.stage_bytes), ceil_div(weight.steps, launch.warps));
  shape.stages = std::clamp(wanted, 2, kMaxStages);
  shape.warp_bytes = shape.stages * shape.stage_bytes;

  const Grid grid =
      spread_evenly({tiles.count(), launch.warps * 32, launch.warps * shape.warp_bytes + barrier_bytes}, launch);
  launch_kernel<kernel<C>>(grid, launch.device, launch.stream, problem, tiles, shape);
}

template <typename T, int kChannels, int kTokens, int kMaxWarps>
void launch(const Problem& problem, const Launch& launch) {
  switch (problem.weight.groups_per_step) {
    case 1: return launch_config<Config<T, kChannels, kTokens, kMaxWarps, 1>>(problem, launch);
    case 2: return launch_config<Config<T, kChannels, kTokens, kMaxWarps, 2>>(problem, launch);
    default: return launch_config<Config<T, kChannels, kTokens, kMaxWarps, 4>>(problem, launch);
  }
}

}  // namespace qlinear::stream
