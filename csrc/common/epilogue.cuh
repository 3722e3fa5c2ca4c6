// From accumulators to y.
//
// mma.sync and wgmma leave the same four sums in a lane for every 8 tokens: channels 2g and 2g + 1 of the
// strip, for tokens 2t and 2t + 1. The two channels are neighbours in y, so eight lanes fill one 32-byte
// sector and no transpose through shared memory is needed.
#pragma once

#include "common/pairs.cuh"

namespace qlinear {

// total += part * factors, with one factor per channel.
__device__ inline void accumulate(float4& total, const float4& part, float2 factors = {1.0f, 1.0f}) {
  total = {fmaf(part.x, factors.x, total.x), fmaf(part.y, factors.x, total.y), fmaf(part.z, factors.y, total.z),
           fmaf(part.w, factors.y, total.w)};
}

// One lane's view of a strip of y. Construct it early: the bias load then hides behind the main loop.
template <typename T>
class OutputWriter {
 public:
  __device__ OutputWriter(const Problem& problem, int strip, int first_token, int lane)
      : problem_(problem), channel_(strip * kStripChannels + lane / 4 * 2), token_(first_token + lane % 4 * 2) {
    bias_bits_ = {load_bias(channel_), load_bias(channel_ + 1)};
  }

  // Writes sums * factors + bias for the 8 tokens that start `offset` tokens into the tile.
  __device__ void store(int offset, const float4& sums, float2 factors) const {
    const float2 bias = {widen_bias(bias_bits_.x), widen_bias(bias_bits_.y)};
    store_token(token_ + offset, sums.x * factors.x + bias.x, sums.z * factors.y + bias.y);
    store_token(token_ + offset + 1, sums.y * factors.x + bias.x, sums.w * factors.y + bias.y);
  }

  // The same for a whole tile, without bounds checks when it lies inside y.
  template <int kCount>
  __device__ void store_all(const float4 (&sums)[kCount], float2 factors) const {
    const float2 bias = {widen_bias(bias_bits_.x), widen_bias(bias_bits_.y)};
    if (problem_.n % 2 != 0 || channel_ >= problem_.n || problem_.m - token_ < 8 * kCount - 6) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) store(8 * j, sums[j], factors);
      return;
    }
    Pair<T>* out = reinterpret_cast<Pair<T>*>(address(token_));
    const int64_t row = problem_.n / 2;
#pragma unroll
    for (int j = 0; j < kCount; ++j, out += 8 * row) {
      out[0] = round_pair<T>(sums[j].x * factors.x + bias.x, sums[j].z * factors.y + bias.y);
      out[row] = round_pair<T>(sums[j].y * factors.x + bias.x, sums[j].w * factors.y + bias.y);
    }
  }

 private:
  __device__ T* address(int token) const {
    return static_cast<T*>(problem_.y) + int64_t(token) * problem_.n + channel_;
  }

  // Raw bits, since converting them here would stall on the load.
  __device__ uint32_t load_bias(int channel) const {
    uint32_t bits = 0;
    if (channel < problem_.n && size_of(problem_.bias_type) == 4)
      bits = static_cast<const uint32_t*>(problem_.bias)[channel];
    if (channel < problem_.n && size_of(problem_.bias_type) == 2)
      bits = static_cast<const uint16_t*>(problem_.bias)[channel];
    return bits;
  }

  __device__ float widen_bias(uint32_t bits) const {
    if (problem_.bias_type == DType::kFloat16) return widen(as_pair<fp16>(bits)).x;
    return __uint_as_float(problem_.bias_type == DType::kBFloat16 ? bits << 16 : bits);
  }

  __device__ void store_token(int token, float first, float second) const {
    if (token >= problem_.m || channel_ >= problem_.n) return;
    const Pair<T> pair = round_pair<T>(first, second);
    T* out = address(token);
    if (problem_.n % 2 == 0) {
      *reinterpret_cast<Pair<T>*>(out) = pair;
    } else {
      out[0] = pair.x;
      if (channel_ + 1 < problem_.n) out[1] = pair.y;
    }
  }

  const Problem& problem_;
  int channel_, token_;
  uint2 bias_bits_;
};

}  // namespace qlinear
