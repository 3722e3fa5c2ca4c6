// The steps around the two multiplications of a block of experts.
//
// A pair is one token and one of its chosen experts. Each pair gets a row, and each expert's rows start a new tile of
// tokens, so a multiplication is a dense one whose tiles read different weights. Rows that no pair has hold anything,
// and nothing reads their results.
#pragma once

#include "common/problem.h"

namespace qlinear {

constexpr int kMaxExperts = 1024;

// Floats of any of the three types. Null data reads as zeros.
struct Floats {
  const void* data;
  DType type;
};

struct Routing {
  const void* index;  // [pairs]: any value that is no expert's stands for none
  bool index_is_wide;
  Floats weights;  // [pairs]
  int tokens, top_k, experts;
  int* rows;  // [pairs], or -1 for none. `route` fills it in
};

// These two enumerations are mirrored in qlinear/kernels/experts.py.
enum class Activation : int { kSilu, kGelu, kGeluTanh, kRelu2 };
enum class GateOrder : int { kHalves, kInterleaved, kUngated };

// activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset), where SiLU is x * sigmoid(alpha * x).
struct Gate {
  Activation activation;
  GateOrder order;
  float limit, alpha, offset;
  bool weighs_inputs;  // whether a pair's weight multiplies the expert's input, and not its output
};

// A 16-bit matrix. A step that writes one fills its rows with zeros from `columns` to `stride`.
struct Rows {
  void* data;
  int columns, stride;
};

struct ExpertSteps {
  Routing routing;
  Gate gate;
  DType type;
  int device;
  cudaStream_t stream;

  // Gives each pair its row, and writes both problems' tiles.
  void route(const Problem& up, const Problem& down) const;
  void spread(Rows tokens, Rows out) const;
  void activate(Rows products, Floats bias, Rows out) const;
  // Adds up each token's rows in the order of its choices, so the bits do not depend on where the rows lie.
  void combine(Rows products, Floats bias, Rows tokens) const;
};

}  // namespace qlinear
