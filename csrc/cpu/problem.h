// What the ops hand to the CPU's kernels. Plain data: no torch.
#pragma once

// All that the kernels use of the standard library, so that none of it is compiled for their instruction set.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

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
  float scale, zero;  // of Scope::kStatic
  float peak;         // of Scope::kTensor
  int64_t k;
  const int32_t* columns;  // act-order, or null
  int64_t sorted_columns;
};

// For one instruction set. Both x and expanded weights have each run's columns in the order in which it decodes.
struct Kernels {
  // One row of x: quantized in `scratch`, which has k floats, and rearranged.
  void (*arrange)(const Weight&, const Inputs&, const float* x, float* scratch, float* arranged);
  void (*multiply)(const Weight&, int64_t tile, const float* arranged, int64_t m, const float* bias, float* y);
  void (*expand)(const Weight&, int64_t tile, float* rows);
};

extern const Kernels kPortable, kAvx2;

}  // namespace qlinear::cpu
