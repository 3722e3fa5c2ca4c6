// What the op hands to the CPU's kernels. Plain data: no torch.
#pragma once

// All that the kernels use of the standard library, so that none of it is compiled for their instruction set.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/types.h"

namespace qlinear::cpu {

constexpr int kRunColumns = 64;    // of one channel, which are decoded together
constexpr int kTileChannels = 32;  // a thread's unit of work
constexpr int kTileTokens = 16;

struct Weight {
  DType type, scale_type, zero_type;
  bool tiled;
  int64_t n, width;  // the packed columns, in whole runs
  int64_t block_rows;
  int span_shift;  // 2^span_shift consecutive steps share their scales
  const uint8_t* codes;
  const uint8_t* groups;
  const uint8_t* factors;  // FP4's
  // Tiled: from one step, or span, to the next. Plain: from one row, or block of rows, to the next.
  int64_t code_stride, group_stride;
  int records, record_bytes;  // of one strip and span
};

struct Inputs {
  DType type;  // that they are quantized to, or kNone
  Scope scope;
  bool asymmetric;
  int64_t k;
  float scale, zero;       // of Scope::kStatic
  float peak;              // of Scope::kTensor
  const int32_t* columns;  // act-order, or null
  int64_t sorted_columns;
};

// For one instruction set. Both x and expanded weights have each run's columns in the order in which it decodes.
struct Kernels {
  // One row of x: quantized in place, and rearranged into runs that lie `stride` apart.
  void (*arrange)(const Weight&, const Inputs&, float* x, float* arranged, int64_t stride);
  // Each tile of tokens is [runs][tokens][columns], since rows that lie a power of two apart would evict each other.
  void (*multiply)(const Weight&, int64_t tile, const float* arranged, int64_t m, float* y);
  void (*expand)(const Weight&, int64_t tile, float* rows);
};

extern const Kernels kPortable, kAvx2;

}  // namespace qlinear::cpu
