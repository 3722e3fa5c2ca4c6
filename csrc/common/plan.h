// From a plan, the heuristic's table of M ranges, to a kernel.
#pragma once

#include <string>

#include "common/problem.h"

namespace qlinear {

// What an instance reads and writes.
struct Signature {
  DType weight;
  bool tiled;
  DType output;
};

// Makes an instance known. setup.py generates these from qlinear/kernels/instances.py.
struct Registration {
  Registration(const char* name, Signature signature, Entry entry);
};

struct Choice {
  Entry entry;
  Launch launch;
  int tile_strips, tile_tokens, granule, alignment;  // only in a plan for experts; see RoutedTiles and Routing

  void run(const Problem& problem, int device, cudaStream_t stream) const {
    Launch placed = launch;
    placed.device = device, placed.stream = stream;
    entry.run(problem, placed);
  }
};

// `plan` lists "smallest_m instance warps splits residents last_wave_splits teams" in rising order of M, with
// semicolons between. One for experts counts pairs as M, and adds the four last numbers of a Choice. A bar may end the
// list; ops/expanded.h reads what follows it. Text, because torch.compile passes a string through untouched and the
// dispatcher copies it cheaply.
Choice look_up(const std::string& plan, Signature signature, int m, const DeviceTraits& traits);

}  // namespace qlinear
