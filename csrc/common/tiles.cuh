// The order in which output tiles are visited.
#pragma once

#include <algorithm>
#include <climits>

#include "common/device.h"
#include "common/problem.h"

namespace qlinear {

// Tiles sweep all channels for one band of tokens before the next band, tokens fastest. CTAs that run
// together then share a band of x and a few strips of weights in L2.
// Routed tiles are listed in memory instead, and may be read only once the previous kernel has finished.
struct TileOrder {
  static constexpr int kBandTokens = 1024;

  int tile_strips, tile_tokens;
  int channel_tiles, token_tiles;
  int last_band;
  Divisor band_size, band_width, last_width;
  const Tile* list;
  const int* listed;  // how many

  TileOrder(const Problem& problem, int strips, int tokens)
      : tile_strips(strips),
        tile_tokens(tokens),
        channel_tiles(ceil_div(problem.strips, strips)),
        token_tiles(ceil_div(problem.m, tokens)),
        band_width(ceil_div(token_tiles, ceil_div(problem.m, kBandTokens))),
        list(problem.routed.list),
        listed(problem.routed.count) {
    require(!list || (problem.routed.strips == strips && problem.routed.tokens == tokens),
            "the tiles were routed for another kernel");
    require(int64_t(channel_tiles) * token_tiles <= INT_MAX / kMaxSplits, "too many output tiles for one launch");
    last_band = (token_tiles - 1) / band_width.divisor;
    band_size = Divisor(band_width.divisor * channel_tiles);
    last_width = Divisor(token_tiles - last_band * band_width.divisor);
  }

  __host__ __device__ bool is_routed() const { return list != nullptr; }
  __host__ __device__ int most() const { return channel_tiles * token_tiles; }
  __device__ int count() const { return is_routed() ? *listed : most(); }

  // Weights that only one tile reads should not push anything else out of L2.
  __device__ bool weights_read_once() const { return token_tiles == 1; }

  __device__ Tile operator[](int index) const { return is_routed() ? list[index] : dense(index); }

  __device__ Tile dense(int index) const {
    if (token_tiles == 1) return {index * tile_strips, 0, 0, kMaxTileTokens};
    int band, within, row, column;
    band_size(band, within, index);
    (band == last_band ? last_width : band_width)(row, column, within);
    return {row * tile_strips, (band * band_width.divisor + column) * tile_tokens, 0, kMaxTileTokens};
  }
};

}  // namespace qlinear
