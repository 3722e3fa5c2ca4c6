// A block of experts in two launches, for so few pairs that they seldom share an expert. Nothing is sorted or copied:
// every pair streams its expert's weights for itself. They must be tiled, since gathering plain ones costs all that
// the saved launches gain.
#pragma once

#include "experts/steps.h"

namespace qlinear {

constexpr int kMaxDirectWarps = 16;  // and so the largest top_k

// One of the launches. In the problem, n and strips are one expert's, and x and y have a row for each token or pair.
struct DirectJob {
  Problem problem;
  Routing routing;
  Floats weights;  // of the pairs, if this launch applies them
  Floats bias;     // [experts][n]
  Gate gate;
  bool is_first;  // which ends in the gate. The second adds up each token's pairs
  int y_columns;
};

// Returns false, with nothing launched, if the job does not fit an SM. A rehearsal only finds that out.
bool launch_direct(const DirectJob& job, bool rehearses, int device, cudaStream_t stream);

}  // namespace qlinear
