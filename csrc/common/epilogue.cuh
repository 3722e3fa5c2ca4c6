// From accumulators to y, for weights whose fragments give a lane two adjacent channels.
//
// mma.sync and wgmma leave the same four sums in a lane for every 8 tokens: channels 2g and 2g + 1 of the
// strip, for tokens 2t and 2t + 1. The two channels are neighbours in y, so eight lanes fill one 32-byte
// sector and no transpose through shared memory is needed.
#pragma once

#include "common/launch.cuh"
#include "common/pairs.cuh"

namespace qlinear {

// total += part * factors, with one factor per channel.
__device__ inline void accumulate(float4& total, const float4& part, float2 factors = {1.0f, 1.0f}) {
  total = {fmaf(part.x, factors.x, total.x), fmaf(part.y, factors.x, total.y), fmaf(part.z, factors.y, total.z),
           fmaf(part.w, factors.y, total.w)};
}

// sums *= factors, with one factor per token.
__device__ inline void scale_tokens(float4& sums, float2 factors) {
  sums = {sums.x * factors.x, sums.y * factors.y, sums.z * factors.x, sums.w * factors.y};
}

// One channel's bias. It stays raw until it is used, since converting it at once would stall on the load.
class Bias {
 public:
  __device__ Bias(const Problem& problem, int channel) {
    if (problem.bias == nullptr || channel >= problem.n) return;
    if (problem.bias_type == DType::kFloat32) bits_ = static_cast<const uint32_t*>(problem.bias)[channel];
    else bits_ = static_cast<const uint16_t*>(problem.bias)[channel];
  }

  __device__ float value(const Problem& problem) const {
    if (problem.bias_type == DType::kFloat16) return widen(as_pair<fp16>(bits_)).x;
    return __uint_as_float(problem.bias_type == DType::kBFloat16 ? bits_ << 16 : bits_);
  }

 private:
  uint32_t bits_ = 0;
};

// For a tile's epilogue. Only the first warp asks: prefetches are not merged, and thousands for one line would queue
// for microseconds.
__device__ inline void prefetch_token_scales(const Problem& problem, int first_token) {
  if (problem.x.scales.data != nullptr && 8 * threadIdx.x < min(kMaxTileTokens, problem.m - first_token))
    prefetch_line(problem.x.scales.data + first_token + 8 * threadIdx.x);
}

// One lane's view of a strip of y. If it is constructed early, its loads hide behind the main loop.
template <typename T>
class OutputWriter {
 public:
  __device__ OutputWriter(const Problem& problem, int strip, int first_token, int lane)
      : problem_(problem),
        channel_(strip * kStripChannels + lane / 4 * 2),
        token_(first_token + lane % 4 * 2),
        bias_{{problem, channel_}, {problem, channel_ + 1}} {}

  // sums * token scales * factors + bias. Pairs 2j and 2j + 1 are the lane's two tokens of octet j.
  template <int kOctets>
  __device__ void round(Pair<T> (&pairs)[2 * kOctets], const float4 (&sums)[kOctets], float2 factors) const {
    if (problem_.x.scales.data == nullptr) {
      round_scaled(pairs, sums, factors);
    } else {
      // The quantizer leaves room after the last token's scale.
      const auto* const scales = reinterpret_cast<const float2*>(problem_.x.scales.data + token_);
      finish(pairs, sums, factors, [&](int octet) { return scales[4 * octet]; });
    }
  }

  // The same for sums that have their tokens' scales already.
  template <int kOctets>
  __device__ void round_scaled(Pair<T> (&pairs)[2 * kOctets], const float4 (&sums)[kOctets], float2 factors) const {
    finish(pairs, sums, factors, [](int) { return float2{1.0f, 1.0f}; });
  }

  __device__ float2 token_scales() const {
    const float* const scales = problem_.x.scales.data;
    return scales == nullptr ? float2{1.0f, 1.0f} : *reinterpret_cast<const float2*>(scales + token_);
  }

  // Where the lane's pairs go, of the tokens before `end`.
  struct Rows {
    T* first;
    int count;
  };
  __device__ Rows rows(int end) const {
    return {static_cast<T*>(problem_.y) + int64_t(token_) * problem_.n + channel_,
            channel_ < problem_.n ? end - token_ : 0};
  }

  template <int kPairs>
  __device__ void store(Rows rows, const Pair<T> (&pairs)[kPairs]) const {
    const auto for_each_row = [&](auto write) {
      T* out = rows.first;
#pragma unroll
      for (int j = 0; j < kPairs / 2; ++j, out += 8 * problem_.n) {
        if (8 * j < rows.count) write(out, pairs[2 * j]);
        if (8 * j + 1 < rows.count) write(out + problem_.n, pairs[2 * j + 1]);
      }
    };
    if (problem_.n % 2 == 0) {
      for_each_row([](T* out, Pair<T> pair) { *reinterpret_cast<Pair<T>*>(out) = pair; });
    } else {
      for_each_row([](T* out, Pair<T> pair) { out[0] = pair.x; });
      if (channel_ + 1 < problem_.n) for_each_row([](T* out, Pair<T> pair) { out[1] = pair.y; });
    }
  }

 private:
  template <int kOctets, typename TokenScales>
  __device__ void finish(Pair<T> (&pairs)[2 * kOctets], const float4 (&sums)[kOctets], float2 factors,
                         TokenScales token_scales) const {
    const float2 bias = {bias_[0].value(problem_), bias_[1].value(problem_)};
    const auto pair = [&](float first, float second, float scale) {
      return round_pair<T>(fmaf(first * scale, factors.x, bias.x), fmaf(second * scale, factors.y, bias.y));
    };
#pragma unroll
    for (int j = 0; j < kOctets; ++j) {
      const float2 scales = token_scales(j);
      pairs[2 * j] = pair(sums[j].x, sums[j].z, scales.x);
      pairs[2 * j + 1] = pair(sums[j].y, sums[j].w, scales.y);
    }
  }

  const Problem& problem_;
  int channel_, token_;
  Bias bias_[2];
};

}  // namespace qlinear
