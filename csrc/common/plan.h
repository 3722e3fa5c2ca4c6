// From a plan, the heuristic's table of M ranges, to a running kernel.
#pragma once

#include <string>

#include "common/problem.h"

namespace qlinear {

using Launcher = void (*)(const Problem&, const Launch&);

// Makes an instance known by name. setup.py generates one for each entry of qlinear/kernels/instances.py.
struct Registration {
  Registration(const char* name, DType activations, Launcher launcher);
};

// Each line of `plan` is "smallest_m instance warps splits residents", in rising order of M.
// Text, because torch.compile passes a string through untouched and the dispatcher copies it cheaply.
void run_plan(const std::string& plan, DType activations, const Problem& problem, int device, cudaStream_t stream);

}  // namespace qlinear
