// Activation quantization inside the streaming kernel. Every CTA repeats it, which for a token or two costs
// less than waiting for a kernel of its own.
#pragma once

#include "common/activations.cuh"
#include "sm80/stream_ring.cuh"

namespace qlinear::stream {

// Half a warp serves a row, as in WarpRing. Lane r also keeps the Quantizer of row r % 8.
template <typename T>
class FusedQuantizer {
 public:
  // The whole CTA must call this: it finds the extent of each row.
  __device__ FusedQuantizer(const Problem& problem, Ledger* ledgers, Tile tile, int rows, int warp, int warps, int lane)
      : rule_(problem.rule),
        rows_(rows),
        lane_(lane),
        kept_(problem.rule, survey(problem, ledgers, tile, rows, warp, warps, lane)) {}

  // Turns a stage's x into codes, in place. Returns the scales of the lane's two tokens for this step.
  __device__ float2 quantize(uint8_t* x) {
#pragma unroll 1
    for (int pair = 0; pair < rows_; pair += 2) {
      const int row = pair + lane_ / 16;
      uint4& piece = *reinterpret_cast<uint4*>(x + x_position(row, lane_ % 16));
      const uint4 values = row < rows_ ? piece : uint4{};
      Quantizer<T> quantizer = kept_;
      if (rule_.scope == Scope::kGroup) {
        Extent<T> extent;
        extent.include({values});
        extent.template share<16>();
        quantizer = Quantizer<T>(rule_, extent);
        const float scale = __shfl_sync(~0u, quantizer.scale, lane_ % 2 * 16);
        if (lane_ % 8 / 2 == pair / 2) kept_.scale = scale;
      } else {
        quantizer.scale = __shfl_sync(~0u, kept_.scale, row);
        quantizer.zero = __shfl_sync(~0u, kept_.zero, row);
        quantizer.reciprocal = __shfl_sync(~0u, kept_.reciprocal, row);
      }
      if (row < rows_) piece = quantizer.wide(values);
    }
    __syncwarp();
    return {__shfl_sync(~0u, kept_.scale, lane_ % 4 * 2), __shfl_sync(~0u, kept_.scale, lane_ % 4 * 2 + 1)};
  }

 private:
  __device__ static Extent<T> survey(const Problem& problem, Ledger* ledgers, Tile tile, int rows, int warp, int warps,
                                     int lane) {
    Extent<T> whole;
    if (problem.rule.scope == Scope::kGroup) return whole;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const T* x = static_cast<const T*>(problem.x.data) + (tile.token + row) * problem.x.stride;
      Extent<T> part;
#pragma unroll 4
      for (int column = (warp * 32 + lane) * 8; column < problem.x.columns; column += warps * 32 * 8) {
        part.include({*reinterpret_cast<const uint4*>(x + column)});
      }
      part.template share<32>();
      if (lane == 0) ledgers[warp].extents[row] = as_bits(part.both);
    }
    __syncthreads();
    for (int other = lane / 8; other < warps; other += 4) {
      whole.both = __hmax2_nan(whole.both, as_pair<T>(ledgers[other].extents[min(lane % 8, rows - 1)]));
    }
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 8)));
    whole.both = __hmax2_nan(whole.both, as_pair<T>(__shfl_xor_sync(~0u, as_bits(whole.both), 16)));
    return whole;
  }

  const ActivationRule& rule_;
  int rows_, lane_;
  Quantizer<T> kept_;
};

// Stands in where x arrives ready.
struct NoQuantizer {
  template <typename... Ignored>
  __device__ explicit NoQuantizer(const Ignored&...) {}
  __device__ float2 quantize(uint8_t*) const { return {1.0f, 1.0f}; }
};

}  // namespace qlinear::stream
