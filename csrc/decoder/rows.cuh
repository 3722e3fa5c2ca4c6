// How the steps address rows, and rotate them.
#pragma once

#include "decoder/steps.h"
#include "experts/pieces.cuh"

namespace qlinear {

struct RowIndex {
  int outer, middle, inner;

  __device__ static RowIndex of(const RowGrid& grid, int row) {
    RowIndex index;
    grid.inner(row, index.inner, row);
    grid.middle(index.outer, index.middle, row);
    return index;
  }

  template <typename Element>
  __device__ Element* in(const Rows& rows) const {
    return static_cast<Element*>(rows.data) + outer * rows.strides[0] + middle * rows.strides[1] +
           inner * rows.strides[2];
  }

  __device__ uint4* pieces(const Rows& rows) const { return reinterpret_cast<uint4*>(in<uint16_t>(rows)); }
};

// How one piece of every head is rotated. Beyond the rotated columns, it changes nothing.
template <typename T>
class PieceRotation {
 public:
  __device__ PieceRotation(const Rotation& rotation, RowIndex index, int piece) {
    const int half = rotation.columns / (2 * kPieceColumns);
    to_twin_ = piece < half ? half : piece < 2 * half ? -half : 0;
    if (to_twin_ != 0)
      cos_ = __ldcg(index.pieces(rotation.cos) + piece), sin_ = __ldcg(index.pieces(rotation.sin) + piece);
  }

  __device__ uint4 operator()(const uint4* piece) const {
    const uint4 bits = piece[0], twin_bits = piece[to_twin_];
    if (to_twin_ == 0) return bits;
    Piece<T> own(bits);
    const Piece<T> twin(twin_bits), cos(cos_), sin(sin_);
    const float sign = to_twin_ > 0 ? -1.0f : 1.0f;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i)
      own.values[i] = fmaf(sign * twin.values[i], sin.values[i], own.values[i] * cos.values[i]);
    return own.rounded();
  }

 private:
  int to_twin_;
  uint4 cos_, sin_;
};

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  return value;
}

}  // namespace qlinear
