// The steps between a decoder's linear layers. Each joins the chain of dependent launches, so that the GEMM after it
// still fetches its first weights during the GEMM before it.
#pragma once

#include "common/problem.h"
#include "experts/steps.h"

namespace qlinear {

constexpr int kMaxNormColumns = 16384;
constexpr int kMaxHeadColumns = 256;

// A 16-bit tensor of up to four dimensions, whose last is contiguous and starts on 16-byte boundaries.
struct Rows {
  void* data;          // may be null
  int64_t strides[3];  // in elements; 0 along a dimension that is broadcast
};

// The sizes that a step's tensors share.
struct RowGrid {
  Divisor middle, inner;
  int rows, columns;
};

// y = s / sqrt(mean(s^2) + epsilon) * (weight + offset), where s = x + residual.
struct NormJob {
  RowGrid grid;
  Rows x, residual, sum, y;
  Floats weight;
  float offset, epsilon;
};

// y = activation(gates) * ups
struct GateJob {
  RowGrid grid;
  Rows gates, ups, y;
  Gate gate;
};

// Turns column i with column i + columns / 2, and leaves any further ones as they are.
struct Rotation {
  Rows cos, sin;
  int columns;  // 0 for none
};

struct RotateJob {
  RowGrid grid;
  Rows x, y;
  Rotation rotation;
};

// One new token of each sequence. Tensors are [batch, heads, tokens or slots, columns].
struct AttendJob {
  Rows queries, keys, values, y;
  Rows new_keys, new_values;  // stored at `slot`, which is then the last that counts. Null if all slots are complete
  const int64_t* slot;
  Rotation rotation;  // of the queries and the new keys
  Rows mask;          // added to the scores, with one element for each slot
  Floats sinks;       // [heads]: a score that joins the softmax, and has no value
  float scale, cap;
  int batch, heads, shared_heads, slots, key_columns, value_columns;
  // Whether the slot, the earlier slots, the mask and the rotation are complete before this kernel can start.
  bool is_early;
  int cluster;      // CTAs that share the slots, and join their parts in shared memory
  int splits;       // clusters that share them, whose parts a second kernel joins
  float* partials;  // for that: [batch, heads, splits, partial_floats()]

  __host__ __device__ int partial_floats() const { return value_columns + 4; }
};

struct DecoderSteps {
  DType type;
  int device;
  cudaStream_t stream;

  void norm(const NormJob& job) const;
  void gate(const GateJob& job) const;
  void rotate(const RotateJob& job) const;
  void divide(AttendJob& job) const;  // sets `cluster` and `splits`
  void attend(const AttendJob& job) const;
};

}  // namespace qlinear
