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
  int last_band;
  Divisor band_size, band_width, last_width;

  TileOrder(const Problem& problem, int strips, int tokens)
      : tile_strips(strips),
        tile_tokens(tokens),
        channel_tiles(ceil_div(problem.strips, strips)),
        token_tiles(ceil_div(problem.m, tokens)),
        band_width(ceil_div(token_tiles, ceil_div(problem.m, kBandTokens))) {
    require(int64_t(channel_tiles) * token_tiles <= INT_MAX / kMaxSplits, "too many output tiles for one launch");
    last_band = (token_tiles - 1) / band_width.divisor;
    band_size = Divisor(band_width.divisor * channel_tiles);
    last_width = Divisor(token_tiles - last_band * band_width.divisor);
  }

  __host__ __device__ int count() const { return channel_tiles * token_tiles; }

  // Weights that only one tile reads should not push anything else out of L2.
  __device__ bool weights_read_once() const { return token_tiles == 1; }

  __device__ Tile operator[](int index) const {
    if (token_tiles == 1) return {index * tile_strips, 0};
    int band, within, row, column;
    band_size(band, within, index);
    (band == last_band ? last_width : band_width)(row, column, within);
    return {row * tile_strips, (band * band_width.divisor + column) * tile_tokens};
  }
};

}  // namespace qlinear
