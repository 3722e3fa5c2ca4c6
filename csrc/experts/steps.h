// The steps around the two multiplications of a block of experts.
//
// A pair is one token and one of its chosen experts. Each pair gets a row, and an expert's rows are adjacent, so a
// multiplication is a dense one whose tiles read different weights. Rows that no pair has hold anything, and nothing
// reads their results.
#pragma once

#include "common/problem.h"

namespace qlinear {

constexpr int kMaxExperts = 1024;

// Floats of any of the three types.
struct Floats {
  const void* data;  // may be null
  DType type;
};

struct Routing {
  const void* index;  // [pairs]: any value that is no expert's stands for none
  bool index_is_wide;
  int pairs, top_k, experts;
  int alignment;  // of each expert's first row; a power of two
  int* rows;      // [pairs], or -1 for none. `spread` fills it in
};

enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu2 };  // mirrored in qlinear/kernels/experts.py

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset), where SiLU is x * sigmoid(alpha * x).
struct Gate {
  Activation activation;
  float limit, alpha, offset;
  int up_column;  // of the products; 0 for ungated experts
};

// A 16-bit matrix that a step reads.
struct Source {
  const void* data;
  int columns, stride;
  Floats bias;  // [experts][stride]
};

// The input of a multiplication, which a step writes in rows of whole steps.
struct Target {
  void* data;
  int rows;
  Divisor steps;
  const int* order;  // act-order, [experts][order_stride]: the column of the source behind each one, or -1
  int order_stride;
  DType code_type;
  float* group_scales;  // [steps][rows]. With these, the step writes 8-bit codes
  int* owners;          // [rows]: each one's expert, if a quantizer will need that
};

// Where the experts' codes lie: in `runs` runs, within each of which they follow one another.
struct StoredCodes {
  const uint8_t* data;
  int runs;
  int64_t run_stride, expert_bytes;
};

// The tiles of one multiplication.
struct Table {
  RoutedTiles tiles;
  int strips;  // of one expert
  StoredCodes codes;
};

struct ExpertSteps {
  Routing routing;
  DType type;
  int device;
  cudaStream_t stream;

  // Gives each pair its row, lists the tiles, and copies each token to its rows, times `weights` if there are any.
  void spread(Source tokens, Floats weights, Target out, Table first, Table second) const;
  void activate(Source products, Gate gate, Target out) const;
  // Adds up every `top_k` pairs' rows in the order of the pairs, so the bits do not depend on where the rows lie.
  void combine(Source products, Floats weights, int top_k, void* out) const;
};

}  // namespace qlinear
