// A finished tile of 16-bit y, which waits in shared memory while TMA writes it out behind the next tile's main loop.
//
// A spare producer warp sends one box at a time. Sent all at once, the boxes would hold up the ring's loads for
// nearly as long as ordinary stores hold up the consumers.
#pragma once

#include <numeric>

#include "common/tiles.cuh"
#include "sm90/tma.cuh"

namespace qlinear::hopper {

constexpr int kOutboxWarps = 8;  // consumers

// The memory is [columns of boxes][tokens][kBoxChannels], swizzled as TMA expects. Hardware barriers guard it, since
// they need no register for a phase. Each warpgroup waits on its own, and so keeps its lead over the other.
template <int kTokens, int kChannels>
struct Outbox {
  static constexpr int kBoxChannels = std::gcd(kChannels, 64);
  static constexpr int kRowBytes = 2 * kBoxChannels, kBytes = 2 * kTokens * kChannels;
  static constexpr int kFull = 1, kFirstEmpty = 2;

  __host__ __device__ static int box_tokens(const Problem& problem) {
    return problem.routed.list ? kRoutedBoxTokens : 64;
  }

  static CUtensorMap describe(const Problem& problem, int device) {
    const Operand y{problem.y, DType::kFloat16, problem.m, problem.n, problem.n};
    return make_tensor_map(y, box_tokens(problem), kRowBytes, device);
  }

  // Steps of 8 tokens, and of whole boxes, add to a position. Steps of 8 channels within a box XOR it.
  __device__ static int position(int token, int channel) {
    const int plain = (channel / kBoxChannels * kTokens + token) * kRowBytes + channel % kBoxChannels * 2;
    return plain ^ (plain >> 3 & (kRowBytes - 16));
  }

  // Every consumer calls this once a tile, with a function that writes its share.
  template <typename Write>
  __device__ static void fill(int warp, Write write) {
    wait_at(kFirstEmpty + warp / 4, 4 + 1);
    write();
    cute::tma_store_fence();
    arrive_at(kFull, kOutboxWarps + 1);
  }

  // So does the whole sending warp. The last tile has no loads to make way for.
  __device__ static void send(const uint8_t* memory, const CUtensorMap& y, Tile tile, int box_tokens, bool is_last) {
    for (int warpgroup = 0; warpgroup < kOutboxWarps / 4; ++warpgroup) arrive_at(kFirstEmpty + warpgroup, 4 + 1);
    wait_at(kFull, kOutboxWarps + 1);
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (int channel = 0; channel < kChannels; channel += kBoxChannels) {
#pragma unroll 1
        for (int token = 0; token < min(kTokens, tile.end - tile.token); token += box_tokens) {
          if (!is_last) cute::tma_store_wait<0>();
          cute::SM90_TMA_STORE_2D::copy(&y, memory + position(token, channel), tile.strip * kStripChannels + channel,
                                        tile.token + token);
          cute::tma_store_arrive();
        }
      }
      cute::tma_store_wait<0>();
    }
    __syncwarp();
  }
};

}  // namespace qlinear::hopper
