// Activation quantization inside the streaming kernel. Every CTA repeats it, which for a few tokens costs
// less than waiting for a kernel of its own.
#pragma once

#include "common/activations.cuh"
#include "sm80/stream_ring.cuh"

namespace qlinear::stream {

// All of x, as codes in shared memory. A step is [8 scales | the tokens' rows], and belongs to the warp that will
// multiply it. Half a warp serves a row, so a warp works on two of its steps at once.
template <typename T>
class QuantizedInput {
 public:
  static constexpr int kScaleBytes = 8 * sizeof(float);

  __host__ __device__ static int step_bytes(int rows) { return kScaleBytes + rows * kRowBytes; }

  // The whole CTA must call this.
  __device__ QuantizedInput(const Problem& problem, uint8_t* shared, Ledger* ledgers, Tile tile, int rows, int warp,
                            int warps, int lane)
      : problem_(problem), shared_(shared), rows_(rows), warp_(warp), warps_(warps), lane_(lane) {
    fetch(tile.token);
    if (problem.rule.scope == Scope::kGroup) quantize_groups();
    else quantize_rows(survey(ledgers));
    __syncwarp();
  }

  __device__ uint8_t* rows_at(int step) const { return shared_ + step * step_bytes(rows_) + kScaleBytes; }
  // Of the lane's two tokens.
  __device__ float2 scales_at(int step) const { return reinterpret_cast<const float2*>(scales(step))[lane_ % 4]; }

 private:
  __device__ float* scales(int step) const { return reinterpret_cast<float*>(rows_at(step) - kScaleBytes); }

  // Calls visit(step, piece) for the lane's eight columns of `row`, in each of its half-warp's steps.
  template <typename Visit>
  __device__ void for_each_piece(int row, Visit visit) const {
#pragma unroll 1
    for (int step = warp_ + lane_ / 16 * warps_; step < problem_.steps; step += 2 * warps_) {
      visit(step, *reinterpret_cast<uint4*>(rows_at(step) + x_position(row, lane_ % 16)));
    }
    __syncwarp();
  }

  __device__ void fetch(int first_token) const {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      const T* x = static_cast<const T*>(problem_.x.data) + (first_token + row) * problem_.x.stride;
      for_each_piece(row, [&](int step, uint4& piece) {
        const int column = step * kStepColumns + lane_ % 16 * 8;
        const bool inside = column < problem_.x.columns;
        copy_async(reinterpret_cast<uint8_t*>(&piece), x + (inside ? column : 0), inside);
      });
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Gives lane r the extent of row r % 8.
  __device__ Extent<T> survey(Ledger* ledgers) const {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      Extent<T> part;
      for_each_piece(row, [&](int, const uint4& piece) { part.include({piece}); });
      part.template share<32>();
      if (lane_ == 0) ledgers[warp_].extents[row] = as_bits(part.both);
    }
    __syncthreads();
    Extent<T> whole;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Ledger& other = ledgers[min(4 * i + lane_ / 8, warps_ - 1)];
      whole.both = __hmax2_nan(whole.both, as_pair<T>(other.extents[min(lane_ % 8, rows_ - 1)]));
    }
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 8)));
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 16)));
    return whole;
  }

  __device__ void quantize_rows(Extent<T> extent) const {
    const Quantizer<T> own(problem_.rule, extent);
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      Quantizer<T> quantizer = own;
      quantizer.scale = __shfl_sync(~0u, own.scale, row);
      quantizer.zero = __shfl_sync(~0u, own.zero, row);
      quantizer.reciprocal = __shfl_sync(~0u, own.reciprocal, row);
      for_each_piece(row, [&](int step, uint4& piece) { convert(quantizer, step, row, piece); });
    }
  }

  __device__ void quantize_groups() const {
#pragma unroll 1
    for (int row = 0; row < rows_; ++row) {
      for_each_piece(row, [&](int step, uint4& piece) {
        Extent<T> extent;
        extent.include({piece});
        extent.template share<16>(0xffffu << (lane_ & 16));
        convert(Quantizer<T>(problem_.rule, extent), step, row, piece);
      });
    }
  }

  __device__ void convert(const Quantizer<T>& quantizer, int step, int row, uint4& piece) const {
    piece = quantizer.wide(piece);
    if (lane_ % 16 == 0) scales(step)[row] = quantizer.scale;
  }

  const Problem& problem_;
  uint8_t* shared_;
  int rows_, warp_, warps_, lane_;
};

// Stands in where x arrives ready, through the ring.
struct StreamedInput {
  template <typename... Ignored>
  __device__ explicit StreamedInput(const Ignored&...) {}
};

}  // namespace qlinear::stream
