// What the bindings hand to a kernel. Plain data: no torch, no device code.
#pragma once

#include <cuda_runtime.h>
#include <cutlass/fast_math.h>

#include <cstdint>

#include "common/device.h"
#include "common/types.h"

namespace qlinear {

constexpr int kMinGroupColumns = 32;
constexpr int kMaxGroupsPerStep = kStepColumns / kMinGroupColumns;
constexpr int kMaxTileTokens = 256;
constexpr int kRoutedBoxTokens = 32;  // the rows of an expert's tile that an outbox writes at a time, real or not
constexpr int kMaxGroupBytes = 2 * kStripChannels * sizeof(float);

__host__ __device__ constexpr bool is_float(DType type) { return type >= DType::kFloat16 && type <= DType::kFloat32; }
__host__ __device__ constexpr bool is_fp4(DType type) { return type == DType::kMxfp4 || type == DType::kNvfp4; }
__host__ __device__ constexpr int size_of(DType type) {
  return type == DType::kNone ? 0 : type == DType::kFloat32 ? 4 : is_float(type) ? 2 : 1;
}

template <typename Int>
__host__ __device__ constexpr Int ceil_div(Int value, Int divisor) {
  return value / divisor + (value % divisor != 0);
}

template <typename Int>
__host__ __device__ constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Divides by a multiplication. A kernel's set-up is a chain of latencies, to which a true division adds 0.1 us.
using Divisor = cutlass::FastDivmod;

// Integer or FP4 weights in blocks of one strip by one step, each in the order of tensor-core fragments.
// FP4's one-byte scales come in twos, so here two of its groups count as one with 16-bit scales.
struct TiledWeight {
  const uint8_t* codes;   // [steps][strips][block_bytes]
  const uint8_t* groups;  // [spans][strips][groups_per_step][16 scales, then 16 zeros]
  const void* channels;   // [strips * 16]: an int8 exponent above every weight of the channel, or FP4's float factor
  DType scale_type;
  DType zero_type;
  int block_bytes;
  int groups_per_step;  // 1, 2 or 4
  int span_shift;       // 2^span_shift consecutive steps share their scales
  int zeros_offset;     // bytes from a group's scales to its zeros
  int group_bytes;      // one group of one strip
  unsigned step_bytes;  // all strips' codes for one step
  unsigned span_bytes;  // all strips' groups for one span

  __host__ __device__ int block_group_bytes() const { return groups_per_step * group_bytes; }
  __host__ __device__ const uint8_t* codes_at(int step, int strip) const {
    return codes + uint64_t(unsigned(step)) * step_bytes + unsigned(strip * block_bytes);
  }
  __host__ __device__ const uint8_t* groups_at(int step, int strip) const {
    return groups + uint64_t(unsigned(step) >> span_shift) * span_bytes + unsigned(strip * block_group_bytes());
  }
};

// One fp32 scale for every `block_rows` rows, and for every step or for all of K.
struct Scales {
  const float* data;
  Divisor block_rows;
  int block_stride;
  int step_stride;  // 0 if one scale spans K

  __host__ __device__ const float* at(int row, int step) const {
    return data + int64_t(block_rows.div(row)) * block_stride + int64_t(step) * step_stride;
  }
};

// A row-major matrix whose rows start on 16-byte boundaries.
struct Operand {
  const void* data;
  DType type;
  int rows;
  int columns;     // a whole number of 16 bytes
  int64_t stride;  // in elements
  Scales scales;   // null data: none
};

// How activations are quantized.
struct ActivationRule {
  DType type;  // kNone, kInt8 or kE4m3
  Scope scope;
  bool asymmetric;
  const float* range;  // the scale and zero point of Scope::kStatic
  // For experts, each of which is a layer with a range, or a scale of Scope::kTensor, of its own.
  const int* owners;        // [rows]; anything in a row that no pair has
  uint32_t* owner_extents;  // zeroed, for Scope::kTensor
  unsigned last_owner;

  __device__ int owner_of(int row) const {
    return owners == nullptr ? 0 : unsigned(owners[row]) <= last_owner ? owners[row] : 0;
  }
};

struct alignas(16) Tile {
  int strip;         // the first strip of channels
  int token;         // the first token
  int expert_strip;  // where its expert starts in the weight; 0 in a dense layer
  int end;           // tokens from here on are not its to write
};

// For experts: the tiles that have work, as an earlier kernel of the stream lists them. See experts/steps.h.
struct RoutedTiles {
  Tile* list;  // null for a dense layer
  int* count;
  int strips, tokens;  // of each
  int granule;         // an expert's rows are shared among its tiles in runs of this many
  int token_tiles;     // under the worst routing
  bool is_early;       // whether the list is complete before this kernel can start
  bool reads_once;     // whether an expert will usually fill only one tile of tokens
};

// Act-order: the column of x behind each of the weight's. Any that x lacks reads as zero.
struct ColumnOrder {
  const int32_t* sources;
  int columns;  // a multiple of 8
};

// y[m, n] = x[m, k] * weight[n, k]^T + bias[n]
struct Problem {
  Operand x;
  TiledWeight tiled;  // the weight is either this
  Operand plain;      // or this
  // False for scaled_mm, whose second operand the previous kernel may still be writing.
  bool weight_is_constant;
  ActivationRule rule;  // how x is quantized, by the GEMM or before it
  // For 8-bit x with zero points, y[m, n] -= token_offsets[m] * weight_sums[n]. Otherwise null.
  const float* token_offsets;
  const float* weight_sums;
  const void* bias;
  DType bias_type;  // kNone without a bias
  void* y;          // contiguous
  int m, n;
  int strips, steps;
  RoutedTiles routed;  // with these, n and strips are one expert's
  ColumnOrder order;   // if the quantizer or the GEMM is to put x in the weight's
};

// What a launcher would ask of an SM.
struct Rehearsal {
  int stages, shared_bytes;

  void record(int ring_stages, int bytes) { stages = ring_stages, shared_bytes = bytes; }
};

// The run-time half of a kernel choice; the instance is the compile-time half.
struct Launch {
  int warps;             // warps that multiply
  int splits;            // CTAs of a cluster that share one tile's K
  int residents;         // CTAs that should fit on an SM at once, which sets a wgmma kernel's depth
  int last_wave_splits;  // as `splits`, for the tiles of a short last wave
  int teams;             // of `warps` warps each, which take a CTA's steps in turn
  const DeviceTraits& traits;
  int device = -1;
  cudaStream_t stream = nullptr;
  Rehearsal* rehearsal = nullptr;  // if set, the launcher fills it in and touches no GPU
};

// How a kernel wants its activations. Weight-only schemes have only kUnordered and kWide.
enum class Form {
  kRaw,        // untouched: it quantizes them itself
  kUnordered,  // untouched: it follows act-order itself
  kWide,       // 16-bit floats: x, or else code minus zero point, which they hold exactly
  kBytes,      // 8-bit codes
  kShuffled,   // the same, with every 16 columns in the order of the int4 layout
};

// A compiled instance.
struct Entry {
  void (*run)(const Problem&, const Launch&);
  Form form;
};

}  // namespace qlinear
