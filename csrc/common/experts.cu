#include <climits>
#include <cub/block/block_scan.cuh>

#include "common/experts.h"
#include "common/launch.cuh"
#include "common/pairs.cuh"

namespace qlinear {
namespace {

constexpr int kThreads = 128, kWidth = 8;  // a thread takes 16 bytes of a row
constexpr int kBandTiles = 8;              // of tokens; see TileOrder

__device__ int expert_of(const Routing& routing, int pair) {
  const int64_t index = routing.index_is_wide ? static_cast<const int64_t*>(routing.index)[pair]
                                              : static_cast<const int32_t*>(routing.index)[pair];
  return index >= 0 && index < routing.experts ? index : -1;
}

__device__ float read(Floats floats, int64_t at) {
  if (floats.data == nullptr) return 0.0f;
  if (floats.type == DType::kFloat32) return static_cast<const float*>(floats.data)[at];
  if (floats.type == DType::kFloat16) return static_cast<const fp16*>(floats.data)[at];
  return static_cast<const bf16*>(floats.data)[at];
}

struct Table {
  RoutedTiles tiles;
  int strips;  // of one expert
};

// `starts` has each expert's first tile of tokens, and `counts` its pairs.
__device__ void write_tiles(Table table, int token_tiles, const int* starts, const int* counts) {
  const RoutedTiles& tiles = table.tiles;
  const int channel_tiles = ceil_div(table.strips, tiles.strips), count = channel_tiles * token_tiles;
  if (threadIdx.x == 0) *tiles.count = count;
  for (int index = threadIdx.x; index < count; index += kMaxExperts) {
    const int first = index / (kBandTiles * channel_tiles) * kBandTiles, width = min(kBandTiles, token_tiles - first);
    const int within = index - first * channel_tiles, token_tile = first + within % width;
    int expert = 0;  // the last that starts no later, since those without a pair start where the next one does
#pragma unroll
    for (int step = kMaxExperts / 2; step > 0; step /= 2) expert += starts[expert + step] <= token_tile ? step : 0;
    const int rows = min(tiles.tokens, counts[expert] - (token_tile - starts[expert]) * tiles.tokens);
    tiles.list[index] = {within / width * tiles.strips, token_tile * tiles.tokens, expert * table.strips, rows};
  }
}

// One CTA, with a thread for each expert. Atomics order the rows within an expert, on which no result depends.
__global__ void __launch_bounds__(kMaxExperts) route_kernel(const Routing routing, const Table up, const Table down) {
  using Scan = cub::BlockScan<int, kMaxExperts, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int counts[kMaxExperts], starts[kMaxExperts], next_rows[kMaxExperts];
  release_next_kernel();
  const int pairs = routing.tokens * routing.top_k, tile_tokens = up.tiles.tokens;
  counts[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();

#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += kMaxExperts) {
    if (const int expert = expert_of(routing, pair); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  int start, token_tiles;
  Scan(scan).ExclusiveSum(ceil_div(counts[threadIdx.x], tile_tokens), start, token_tiles);
  starts[threadIdx.x] = start, next_rows[threadIdx.x] = start * tile_tokens;
  __syncthreads();

#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += kMaxExperts) {
    const int expert = expert_of(routing, pair);
    routing.rows[pair] = expert < 0 ? -1 : atomicAdd(&next_rows[expert], 1);
  }
  write_tiles(up, token_tiles, starts, counts);
  write_tiles(down, token_tiles, starts, counts);
}

// kWidth adjacent columns of a row.
template <typename T>
struct Piece {
  float values[kWidth] = {};

  Piece() = default;
  __device__ Piece(Rows rows, int64_t row, int column) {
    const T* const source = static_cast<const T*>(rows.data) + row * rows.stride + column;
    if (column + kWidth <= rows.columns && is_aligned(source)) {
      const uint4 bits = *reinterpret_cast<const uint4*>(source);
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const float2 pair = widen(as_pair<T>(words[i]));
        values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = column + i < rows.columns ? float(source[i]) : 0.0f;
    }
  }

  // A product, with the bias of the pair's expert.
  __device__ Piece(Rows products, Floats bias, const Routing& routing, int pair, int row, int column)
      : Piece(products, row, column) {
    if (bias.data == nullptr) return;
    const int64_t first = int64_t(expert_of(routing, pair)) * products.stride + column;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] += column + i < products.columns ? read(bias, first + i) : 0.0f;
  }

  __device__ void store(Rows rows, int64_t row, int column) const {
    T* const target = static_cast<T*>(rows.data) + row * rows.stride + column;
    const auto value = [&](int i) { return column + i < rows.columns ? values[i] : 0.0f; };
    if (column + kWidth <= rows.stride && is_aligned(target)) {
      const auto word = [&](int i) { return as_bits(round_pair<T>(value(i), value(i + 1))); };
      *reinterpret_cast<uint4*>(target) = {word(0), word(2), word(4), word(6)};
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (column + i < rows.stride) target[i] = T(value(i));
      }
    }
  }

 private:
  __device__ static bool is_aligned(const T* address) { return reinterpret_cast<uintptr_t>(address) % 16 == 0; }
};

// What a step reads and writes. A CTA takes one of `parts` of the columns, for one pair or one token.
struct Job {
  Routing routing;
  Gate gate;
  Rows in, out;
  Floats bias;
  Divisor parts;
};

struct Spread {
  template <typename T>
  __device__ static void run(const Job& job, int pair, int column) {
    const int row = job.routing.rows[pair];
    Piece<T> piece(job.in, pair / job.routing.top_k, column);
    if (job.gate.weighs_inputs) {
      const float weight = read(job.routing.weights, pair);
      for (float& value : piece.values) value *= weight;
    }
    if (row >= 0) piece.store(job.out, row, column);
  }
};

struct Activate {
  // Comparisons are written so that a NaN comes through.
  __device__ static float activated(const Gate& gate, float x) {
    x = x > gate.limit ? gate.limit : x;
    if (gate.activation == Activation::kGelu) return 0.5f * x * erfcf(-0.70710678f * x);
    if (gate.activation == Activation::kRelu2) return x < 0.0f ? 0.0f : x * x;
    const float slope = gate.activation == Activation::kSilu ? gate.alpha : 1.59576912f * (1.0f + 0.044715f * x * x);
    return __fdividef(x, 1.0f + __expf(-slope * x));
  }

  template <typename T>
  __device__ static void run(const Job& job, int pair, int column) {
    const int row = job.routing.rows[pair];
    if (row < 0) return;
    const Gate& gate = job.gate;
    const bool interleaved = gate.order == GateOrder::kInterleaved, gated = gate.order != GateOrder::kUngated;
    const auto load = [&](int at) { return Piece<T>(job.in, job.bias, job.routing, pair, row, at); };
    const Piece<T> first = load(interleaved ? 2 * column : column);
    const Piece<T> second = gated ? load(interleaved ? 2 * column + kWidth : job.out.columns + column) : Piece<T>();
    Piece<T> result;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const Piece<T>& half = i < kWidth / 2 ? first : second;
      const float x = interleaved ? half.values[2 * i % kWidth] : first.values[i];
      const float up = interleaved ? half.values[2 * i % kWidth + 1] : second.values[i];
      const float factor = (fabsf(up) > gate.limit ? copysignf(gate.limit, up) : up) + gate.offset;
      result.values[i] = activated(gate, x) * (gated ? factor : 1.0f);
    }
    result.store(job.out, row, column);
  }
};

struct Combine {
  template <typename T>
  __device__ static void run(const Job& job, int token, int column) {
    const Routing& routing = job.routing;
    Piece<T> total;
#pragma unroll 4
    for (int pair = token * routing.top_k; pair < (token + 1) * routing.top_k; ++pair) {
      const int row = routing.rows[pair];
      const float weight = job.gate.weighs_inputs ? 1.0f : read(routing.weights, pair);
      if (row < 0) continue;
      const Piece<T> piece(job.in, job.bias, routing, pair, row, column);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) total.values[i] = fmaf(weight, piece.values[i], total.values[i]);
    }
    total.store(job.out, token, column);
  }
};

template <typename Step, typename T>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  int item, part;
  job.parts(item, part, blockIdx.x);
  const int column = (part * kThreads + threadIdx.x) * kWidth;
  await_previous_kernel();
  if (column < job.out.stride) Step::template run<T>(job, item, column);
}

template <typename Step>
void launch_step(const ExpertSteps& steps, int items, Rows in, Floats bias, Rows out) {
  const int parts = ceil_div(out.stride, kThreads * kWidth);
  require(int64_t(items) * parts <= INT_MAX, "too many tokens for one call of the experts");
  const Job job{steps.routing, steps.gate, in, out, bias, Divisor(parts)};
  Grid grid{items * parts, kThreads};
  grid.leaves_shared_memory = true;
  if (steps.type == DType::kBFloat16) launch_kernel<step_kernel<Step, bf16>>(grid, steps.device, steps.stream, job);
  else launch_kernel<step_kernel<Step, fp16>>(grid, steps.device, steps.stream, job);
}

}  // namespace

void ExpertSteps::route(const Problem& up, const Problem& down) const {
  Grid grid{1, kMaxExperts};
  grid.leaves_shared_memory = true;
  launch_kernel<route_kernel>(grid, device, stream, routing, Table{up.routed, up.strips},
                              Table{down.routed, down.strips});
}

void ExpertSteps::spread(Rows tokens, Rows out) const {
  launch_step<Spread>(*this, routing.tokens * routing.top_k, tokens, {}, out);
}

void ExpertSteps::activate(Rows products, Floats bias, Rows out) const {
  launch_step<Activate>(*this, routing.tokens * routing.top_k, products, bias, out);
}

void ExpertSteps::combine(Rows products, Floats bias, Rows tokens) const {
  launch_step<Combine>(*this, routing.tokens, products, bias, tokens);
}

}  // namespace qlinear
