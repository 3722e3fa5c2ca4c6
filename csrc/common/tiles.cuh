// The order in which output tiles are visited.
#pragma once

#include <algorithm>
#include <climits>

#include "common/device.h"
#include "common/problem.h"

namespace qlinear {

struct Tile {
  int strip;  // the first strip of channels
  int token;  // the first token
};

// Tiles sweep all channels for one band of tokens before the next band, tokens fastest. CTAs that run
// together then share a band of x and a few strips of weights in L2.
struct TileOrder {
  static constexpr int kBandTokens = 1024;

  int tile_strips, tile_tokens;
  int channel_tiles, token_tiles;
  int band_tiles;

  TileOrder(const Problem& problem, int strips, int tokens)
      : tile_strips(strips),
        tile_tokens(tokens),
        channel_tiles(ceil_div(problem.strips, strips)),
        token_tiles(ceil_div(problem.m, tokens)),
        band_tiles(ceil_div(token_tiles, ceil_div(problem.m, kBandTokens))) {
    require(int64_t(channel_tiles) * token_tiles <= INT_MAX / kMaxSplits, "too many output tiles for one launch");
  }

  __host__ __device__ int count() const { return channel_tiles * token_tiles; }

  // Weights that only one tile reads should not push anything else out of L2.
  __device__ bool weights_read_once() const { return token_tiles == 1; }

  __device__ Tile operator[](unsigned index) const {
    if (token_tiles == 1) return {int(index) * tile_strips, 0};
    const unsigned band_size = band_tiles * channel_tiles;
    const int first = index / band_size * band_tiles;
    const unsigned width = min(band_tiles, token_tiles - first);
    const unsigned within = index % band_size;
    return {int(within / width) * tile_strips, (first + int(within % width)) * tile_tokens};
  }
};

}  // namespace qlinear
