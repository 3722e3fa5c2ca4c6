// The two ways in which the streaming kernel gets x into shared memory. A step's rows lie at rows_at(step) + base().
#pragma once

#include "common/activations.cuh"
#include "common/registers.cuh"
#include "sm80/stream_ring.cuh"

namespace qlinear::stream {

// A lane's place in its CTA, and the CTA's tokens.
struct Place {
  int first_token, rows;
  int warp, warps, lane;
};

// x as it is, one of the warp's steps at each fetch. Eight lanes copy a row; past its end, they write zeros.
// It needs no second stage: x moves to registers as a step begins, and the next comes from L2 while that step runs.
template <typename T, int kTokens>
class StreamedInput {
 public:
  __device__ StreamedInput(const Problem& problem, const RingShape& shape, uint8_t* shared, Place place)
      : shared_(shared),
        base_(place.warp * shape.warp_bytes + shape.x_offset),
        advance_(place.warps * kStepColumns),
        stride_(problem.x.stride) {
    const int row = place.lane / 8, column = place.warp * kStepColumns + place.lane % 8 * 8;
    source_ = static_cast<const T*>(problem.x.data) + (place.first_token + row) * stride_ + column;
    for (int i = 0; i < 2; ++i) targets_[i] = kept(base_ + x_position(row + 4 * i, place.lane % 8));
    rows_left_ = kept(place.warp < problem.steps ? place.rows - row : 0);
    columns_left_ = problem.x.columns - column;
  }

  __device__ void fetch() {
    const T* source = source_;
#pragma unroll
    for (int row = 0; row < kTokens; row += 4, source += 4 * stride_) {
      if (row >= rows_left_) continue;
      uint8_t* const target = shared_ + targets_[row / 4 % 2] + row / 8 * 8 * kRowBytes;
      copy_async(target, source, columns_left_ > 0);
      copy_async(target + 128, source + 64, columns_left_ > 64);
    }
    columns_left_ -= advance_, source_ += advance_;
    cute::cp_async_fence();
  }

  __device__ int base() const { return base_; }
  __device__ uint8_t* rows_at(int) const { return shared_; }
  __device__ float2 scales_at(int) const { return {1.0f, 1.0f}; }

 private:
  uint8_t* shared_;
  const T* source_;
  int base_, advance_, targets_[2], rows_left_, columns_left_;
  int64_t stride_;
};

// All of x at one fetch, then quantized in place. Every CTA repeats that, which for a few tokens costs less than
// waiting for a kernel of its own. A step is [8 scales | the tokens' rows], and belongs to the warp that will
// multiply it. Half a warp serves a row, so a warp works on two of its steps at once.
template <typename T>
class QuantizedInput : Place {
 public:
  static constexpr int kScaleBytes = 128;  // keeps the rows aligned

  __host__ __device__ static int step_bytes(int rows) { return kScaleBytes + rows * kRowBytes; }

  __device__ QuantizedInput(const Problem& problem, const RingShape& shape, uint8_t* shared, Place place)
      : Place(place), problem_(problem), shared_(shared + warps * (shape.warp_bytes + sizeof(Ledger))) {}

  __device__ void fetch() const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const T* x = static_cast<const T*>(problem_.x.data) + (first_token + row) * problem_.x.stride;
      for_each_piece(row, [&](int step, uint4& piece) {
        const int column = step * kStepColumns + lane % 16 * 8;
        copy_async(reinterpret_cast<uint8_t*>(&piece), x + column, column < problem_.x.columns);
      });
    }
  }

  // The whole CTA must call this.
  __device__ void quantize(Ledger* ledgers) const {
    await_all_copies();
    if (problem_.rule.scope == Scope::kGroup) quantize_groups();
    else quantize_rows(survey(ledgers));
    __syncwarp();
  }

  __device__ int base() const { return 0; }
  __device__ uint8_t* rows_at(int step) const { return shared_ + step * step_bytes(rows) + kScaleBytes; }
  // Of the lane's two tokens.
  __device__ float2 scales_at(int step) const { return reinterpret_cast<const float2*>(scales(step))[lane % 4]; }

 private:
  __device__ float* scales(int step) const { return reinterpret_cast<float*>(rows_at(step) - kScaleBytes); }

  // Calls visit(step, piece) for the lane's eight columns of `row`, in each of its half-warp's steps.
  template <typename Visit>
  __device__ void for_each_piece(int row, Visit visit) const {
#pragma unroll 1
    for (int step = warp + lane / 16 * warps; step < problem_.steps; step += 2 * warps) {
      visit(step, *reinterpret_cast<uint4*>(rows_at(step) + x_position(row, lane % 16)));
    }
    __syncwarp();
  }

  // Gives lane r the extent of row r % 8.
  __device__ Extent<T> survey(Ledger* ledgers) const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      Extent<T> part;
      for_each_piece(row, [&](int, const uint4& piece) { part.include({piece}); });
      part.template share<32>();
      if (lane == 0) ledgers[warp].extents[row] = as_bits(part.both);
    }
    __syncthreads();
    Extent<T> whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Ledger& other = ledgers[min(4 * i + lane / 8, warps - 1)];
      whole.both = __hmax2_nan(whole.both, as_pair<T>(other.extents[min(lane % 8, rows - 1)]));
    }
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 8)));
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 16)));
    return whole;
  }

  __device__ void quantize_rows(Extent<T> extent) const {
    const Quantizer<T> own(problem_.rule, extent);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      Quantizer<T> quantizer = own;
      quantizer.scale = __shfl_sync(~0u, own.scale, row);
      quantizer.zero = __shfl_sync(~0u, own.zero, row);
      quantizer.reciprocal = __shfl_sync(~0u, own.reciprocal, row);
      for_each_piece(row, [&](int step, uint4& piece) { convert(quantizer, step, row, piece); });
    }
  }

  __device__ void quantize_groups() const {
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      for_each_piece(row, [&](int step, uint4& piece) {
        Extent<T> extent;
        extent.include({piece});
        extent.template share<16>(0xffffu << (lane & 16));
        convert(Quantizer<T>(problem_.rule, extent), step, row, piece);
      });
    }
  }

  __device__ void convert(const Quantizer<T>& quantizer, int step, int row, uint4& piece) const {
    piece = quantizer.wide(piece);
    if (lane % 16 == 0) scales(step)[row] = quantizer.scale;
  }

  const Problem& problem_;
  uint8_t* shared_;
};

}  // namespace qlinear::stream
