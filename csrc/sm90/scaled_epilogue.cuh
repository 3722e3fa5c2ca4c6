// From scaled sums to y, for plain operands. For every 8 columns, a lane holds rows g and g + 8 of its warp's
// 16, at columns 2t and 2t + 1.
#pragma once

#include "common/epilogue.cuh"

namespace qlinear::hopper {

// What a channel adds to its sums: the bias, and a correction if x has zero points.
class ChannelTerms {
 public:
  __device__ ChannelTerms(const Problem& problem, int channel) : bias_(problem, channel) {
    if (problem.token_offsets != nullptr && channel < problem.n) weight_sum_ = problem.weight_sums[channel];
  }

  __device__ float add(const Problem& problem, float sum, float token_offset) const {
    return fmaf(-token_offset, weight_sum_, sum) + bias_.value(problem);
  }

 private:
  Bias bias_;
  float weight_sum_ = 0.0f;
};

__device__ inline float token_offset(const Problem& problem, int token) {
  return problem.token_offsets != nullptr && token < problem.m ? problem.token_offsets[token] : 0.0f;
}

template <typename Out>
__device__ inline void store_one(const Problem& problem, int token, int channel, float value) {
  if (token < problem.m && channel < problem.n) static_cast<Out*>(problem.y)[int64_t(token) * problem.n + channel] = Out(value);
}

// Rows are channels. The output is small here, so single stores will do.
template <typename Out>
class SwappedWriter {
 public:
  __device__ SwappedWriter(const Problem& problem, int first_channel, int first_token, int lane)
      : problem_(problem), channel_(first_channel + lane / 4), token_(first_token + lane % 4 * 2),
        terms_{{problem, channel_}, {problem, channel_ + 8}} {}

  __device__ void store(int offset, const float4& sums) const {
    store_token(token_ + offset, sums.x, sums.z);
    store_token(token_ + offset + 1, sums.y, sums.w);
  }

 private:
  __device__ void store_token(int token, float first, float second) const {
    const float offset = token_offset(problem_, token);
    store_one<Out>(problem_, token, channel_, terms_[0].add(problem_, first, offset));
    store_one<Out>(problem_, token, channel_ + 8, terms_[1].add(problem_, second, offset));
  }

  const Problem& problem_;
  int channel_, token_;
  ChannelTerms terms_[2];
};

// Lane t of each four ends up with words[t] of all four.
__device__ inline void transpose_in_quads(uint32_t (&words)[4], int lane) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = __shfl_xor_sync(~0u, lane & bit ? words[low] : words[low | bit], bit);
      if (lane & bit) words[low] = received;
      else words[low | bit] = received;
    }
  }
}

// Rows are tokens. Lanes trade their pairs of channels so that each stores 16 bytes at a time.
template <typename Out, int kOctets>
__device__ inline void store_unswapped(const Problem& problem, float4 (&sums)[kOctets], int first_token, int first_channel, int lane) {
  const int token = first_token + lane / 4, channel = first_channel + lane % 4 * 2;
  if (problem.bias_type != DType::kNone || problem.token_offsets != nullptr) {
    const float2 offsets = {token_offset(problem, token), token_offset(problem, token + 8)};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const ChannelTerms left(problem, channel + 8 * octet), right(problem, channel + 8 * octet + 1);
      float4& four = sums[octet];
      four = {left.add(problem, four.x, offsets.x), right.add(problem, four.y, offsets.x),
              left.add(problem, four.z, offsets.y), right.add(problem, four.w, offsets.y)};
    }
  }

  if constexpr (sizeof(Out) == 2) {
    if (problem.n % 8 == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Out* const row = static_cast<Out*>(problem.y) + int64_t(token + 8 * half) * problem.n;
#pragma unroll
        for (int first = 0; first < kOctets; first += 4) {
          uint32_t words[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float4& four = sums[first + i];
            words[i] = as_bits(half ? round_pair<Out>(four.z, four.w) : round_pair<Out>(four.x, four.y));
          }
          transpose_in_quads(words, lane);
          const int start = first_channel + (first + lane % 4) * 8;
          if (token + 8 * half < problem.m && start < problem.n) {
            *reinterpret_cast<uint4*>(row + start) = {words[0], words[1], words[2], words[3]};
          }
        }
      }
      return;
    }
  }
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    store_one<Out>(problem, token, channel + 8 * octet, sums[octet].x);
    store_one<Out>(problem, token, channel + 8 * octet + 1, sums[octet].y);
    store_one<Out>(problem, token + 8, channel + 8 * octet, sums[octet].z);
    store_one<Out>(problem, token + 8, channel + 8 * octet + 1, sums[octet].w);
  }
}

}  // namespace qlinear::hopper
