// What the bindings hand to a kernel. Plain data: no torch, no device code.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace qlinear {

// Weights are packed in blocks of one strip of channels by one step of K. See docs/layout.md.
constexpr int kStripChannels = 16;
constexpr int kStepColumns = 128;
constexpr int kBlockBytes = kStripChannels * kStepColumns / 2;
constexpr int kMaxGroupBytes = 2 * kStripChannels * sizeof(float);

enum class DType : int { kNone, kInt8, kFloat16, kBFloat16, kFloat32 };

__host__ __device__ constexpr int size_of(DType type) {
  return type == DType::kNone ? 0 : type == DType::kInt8 ? 1 : type == DType::kFloat32 ? 4 : 2;
}

template <typename Int>
__host__ __device__ constexpr Int ceil_div(Int value, Int divisor) {
  return value / divisor + (value % divisor != 0);
}

struct PackedWeight {
  const uint8_t* codes;     // [steps][strips][kBlockBytes]
  const uint8_t* groups;    // [spans][strips][groups_per_step][16 scales, then 16 zeros]
  const int8_t* exponents;  // [strips * 16]: every weight of a channel is below 2^exponent
  DType scale_type;
  DType zero_type;
  int strips;
  int steps;
  int groups_per_step;  // 1, 2 or 4
  int span_shift;       // 2^span_shift consecutive steps share their scales
  int zeros_offset;     // bytes from a group's scales to its zeros
  int group_bytes;      // one group of one strip
  unsigned step_bytes;  // all strips' codes for one step
  unsigned span_bytes;  // all strips' groups for one span

  __host__ __device__ int block_group_bytes() const { return groups_per_step * group_bytes; }
  __host__ __device__ const uint8_t* codes_at(int step, int strip) const {
    return codes + uint64_t(unsigned(step)) * step_bytes + unsigned(strip) * kBlockBytes;
  }
  __host__ __device__ const uint8_t* groups_at(int step, int strip) const {
    return groups + uint64_t(unsigned(step) >> span_shift) * span_bytes + unsigned(strip * block_group_bytes());
  }
};

// y[m, n] = x[m, k] * weight[n, k]^T + bias[n]
struct Problem {
  const void* x;     // rows start on 16-byte boundaries
  int64_t x_stride;  // in elements
  PackedWeight weight;
  const void* bias;
  DType bias_type;  // kNone without a bias
  void* y;          // contiguous, of x's type
  int m;
  int n;
  int k;  // a multiple of 8
};

// The run-time half of a kernel choice; the instance is the compile-time half.
struct Launch {
  int warps;      // warps that multiply
  int splits;     // CTAs of a cluster that share one tile's K
  int residents;  // CTAs that should fit on an SM at once, which sets the depth of the pipeline
  cudaStream_t stream;
  int device;
};

}  // namespace qlinear
