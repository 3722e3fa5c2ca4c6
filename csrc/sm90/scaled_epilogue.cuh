// From scaled sums to y, for plain operands. For every 8 columns, a lane holds rows g and g + 8 of its warp's
// 16, at columns 2t and 2t + 1.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "common/epilogue.cuh"

namespace qlinear::hopper {

// What a channel adds to its sums: the bias, and a correction if x has zero points.
class ChannelTerms {
 public:
  __device__ ChannelTerms(const Problem& problem, const Tile& tile, int channel) : bias_(problem, channel) {
    if (problem.token_offsets != nullptr && channel < problem.n)
      weight_sum_ = problem.weight_sums[tile.expert_strip * kStripChannels + channel];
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

// Rows are channels. The output is small here, so single stores will do.
template <typename Out>
class SwappedWriter {
 public:
  __device__ SwappedWriter(const Problem& problem, const Tile& tile, int first_row, int lane)
      : problem_(problem),
        channel_(tile.strip * kStripChannels + first_row + lane / 4),
        token_(tile.token + lane % 4 * 2),
        end_(tile.end),
        terms_{{problem, tile, channel_}, {problem, tile, channel_ + 8}} {}

  __device__ void store(int offset, const float4& sums) const {
    store_token(token_ + offset, sums.x, sums.z);
    store_token(token_ + offset + 1, sums.y, sums.w);
  }

 private:
  __device__ void store_token(int token, float first, float second) const {
    const float offset = token_offset(problem_, token);
    const Out values[] = {Out(terms_[0].add(problem_, first, offset)), Out(terms_[1].add(problem_, second, offset))};
    Out* const out = static_cast<Out*>(problem_.y) + int64_t(token) * problem_.n + channel_;
    const int room = token < end_ ? problem_.n - channel_ : 0;
    if (room > 0) out[0] = values[0];
    if (room > 8) out[8] = values[1];
  }

  const Problem& problem_;
  int channel_, token_, end_;
  ChannelTerms terms_[2];
};

// Gives lane t of each four the words[t] of all four. Shuffles would take eight times the instructions.
class Transposer {
 public:
  static constexpr int kBytes = 32 * sizeof(uint4);

  __device__ Transposer(uint8_t* scratch, int lane)
      : written_(slot(scratch, lane % 8, lane / 8)), read_(slot(scratch, lane / 4, lane % 4)) {}

  __device__ uint4 operator()(const uint32_t (&words)[4]) const {
    __syncwarp();
    cute::SM90_U32x4_STSM_N::copy(words[0], words[1], words[2], words[3],
                                  *reinterpret_cast<cute::uint128_t*>(written_));
    __syncwarp();
    return *read_;
  }

 private:
  // The XOR spreads both the writes and the reads over all banks.
  __device__ static uint4* slot(uint8_t* scratch, int row, int word) {
    return reinterpret_cast<uint4*>(scratch) + word * 8 + (row ^ 2 * word);
  }

  uint4 *written_, *read_;
};

__device__ inline bool has_channel_terms(const Problem& problem) {
  return problem.bias_type != DType::kNone || problem.token_offsets != nullptr;
}

// Rows are tokens, and a lane's passes lie 64 apart.
template <int kPasses, int kOctets>
__device__ inline void add_channel_terms(const Problem& problem, float4 (&sums)[kPasses][kOctets], const Tile& tile,
                                         int first_row, int lane) {
  const int token = tile.token + first_row + lane / 4, channel = tile.strip * kStripChannels + lane % 4 * 2;
  float2 offsets[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    offsets[pass] = {token_offset(problem, token + 64 * pass), token_offset(problem, token + 64 * pass + 8)};
  }
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    const ChannelTerms left(problem, tile, channel + 8 * octet), right(problem, tile, channel + 8 * octet + 1);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      float4& four = sums[pass][octet];
      four = {left.add(problem, four.x, offsets[pass].x), right.add(problem, four.y, offsets[pass].x),
              left.add(problem, four.z, offsets[pass].y), right.add(problem, four.w, offsets[pass].y)};
    }
    if (octet % 8 == 7) __syncwarp();  // keeps the later loads from being hoisted, which would spill
  }
}

// One of a lane's two rows. Where rows are aligned, lanes trade their pairs of channels and store 16 bytes each.
template <typename Out, int kOctets>
__device__ inline void store_row(const Problem& problem, const float4 (&sums)[kOctets], const Transposer& transpose,
                                 bool second, const Tile& tile, int token, int lane) {
  const int first_channel = tile.strip * kStripChannels;
  Out* const row = static_cast<Out*>(problem.y) + int64_t(token) * problem.n + first_channel;
  const int channels = token < tile.end ? problem.n - first_channel : 0;
  const auto pair = [&](int octet) {
    return second ? float2{sums[octet].z, sums[octet].w} : float2{sums[octet].x, sums[octet].y};
  };
  if constexpr (sizeof(Out) == 2) {
    if (problem.n % 8 == 0) {
#pragma unroll
      for (int first = 0; first < kOctets; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) words[i] = as_bits(round_pair<Out>(pair(first + i).x, pair(first + i).y));
        const uint4 eight = transpose(words);
        const int start = (first + lane % 4) * 8;
        if (start < channels) *reinterpret_cast<uint4*>(row + start) = eight;
      }
      return;
    }
  }
  Out* const own = row + lane % 4 * 2;
  const int room = channels - lane % 4 * 2;
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (8 * octet < room) own[8 * octet] = Out(pair(octet).x);
    if (8 * octet + 1 < room) own[8 * octet + 1] = Out(pair(octet).y);
  }
}

template <typename Out, int kPasses, int kOctets>
__device__ inline void store_unswapped(const Problem& problem, const float4 (&sums)[kPasses][kOctets],
                                       const Transposer& transpose, const Tile& tile, int first_row, int lane) {
  const int token = tile.token + first_row + lane / 4;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    store_row<Out>(problem, sums[pass], transpose, /*second=*/false, tile, token + 64 * pass, lane);
    store_row<Out>(problem, sums[pass], transpose, /*second=*/true, tile, token + 64 * pass + 8, lane);
  }
}

// The same into an outbox, 16 tokens by 16 channels at a time. `first_token` counts from the start of the tile.
template <typename Out, typename Outbox, int kPasses, int kOctets>
__device__ inline void post_unswapped(uint8_t* outbox, const float4 (&sums)[kPasses][kOctets], int first_token,
                                      int lane) {
  const auto round = [](float left, float right) { return as_bits(round_pair<Out>(left, right)); };
  const int own = Outbox::position(first_token + lane % 16, lane / 16 * 8);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const int within = 8 * octet % Outbox::kBoxChannels;
      uint8_t* const target = outbox + Outbox::position(64 * pass, 8 * octet - within) + (own ^ 2 * within);
      const float4 &left = sums[pass][octet], &right = sums[pass][octet + 1];
      cute::SM90_U32x4_STSM_N::copy(round(left.x, left.y), round(left.z, left.w), round(right.x, right.y),
                                    round(right.z, right.w), *reinterpret_cast<cute::uint128_t*>(target));
    }
  }
}

}  // namespace qlinear::hopper
