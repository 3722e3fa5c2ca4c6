// The numbers of the packed layout, which the GPU's kernels and the CPU's share.
#pragma once

namespace qlinear {

// Work is cut into strips of channels and steps of K. See docs/layout.md.
constexpr int kStripChannels = 16;
constexpr int kStepColumns = 128;

// These are mirrored in qlinear/number_types.py and qlinear/kernels/layout.py, and their numbers are stored.
// As the type of zero points, kInt4 means int8 values within -8..8.
enum class DType : int { kNone, kInt8, kFloat16, kBFloat16, kFloat32, kE4m3, kInt4, kE8m0, kMxfp4, kNvfp4 };
enum class Scope : int { kToken, kGroup, kTensor, kStatic };  // what shares an activation scale

}  // namespace qlinear
