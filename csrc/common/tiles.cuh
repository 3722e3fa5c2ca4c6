// The order in which output tiles are visited.
#pragma once

#include <algorithm>
#include <climits>

#include "common/device.h"
#include "common/launch.cuh"
#include "common/problem.h"

namespace qlinear {

// Tiles sweep all channels for one band of tokens before the next band, tokens fastest. CTAs that run
// together then share a band of x and a few strips of weights in L2.
// Routed tiles are listed in memory instead, and may be read only after await_list.
struct TileOrder {
  static constexpr int kBandTokens = 1024;

  int tile_strips, tile_tokens;
  int end, token_tiles;  // no tile from `end` on is visited
  int last_band, m;
  Divisor band_size, band_width, last_width;
  const Tile* list;
  const int* listed;  // how many
  bool awaits_list;
  bool weights_read_once;  // so they should not push anything else out of L2

  TileOrder(const Problem& problem, int strips, int tokens)
      : tile_strips(strips),
        tile_tokens(tokens),
        token_tiles(problem.routed.list ? problem.routed.token_tiles : ceil_div(problem.m, tokens)),
        m(problem.m),
        band_width(ceil_div(token_tiles, ceil_div(problem.m, kBandTokens))),
        list(problem.routed.list),
        listed(problem.routed.count),
        awaits_list(list && !problem.routed.is_early),
        weights_read_once(list ? problem.routed.reads_once : token_tiles == 1) {
    require(!list || (problem.routed.strips == strips && problem.routed.tokens == tokens),
            "the tiles were routed for another kernel");
    const int channel_tiles = ceil_div(problem.strips, strips);
    require(int64_t(channel_tiles) * token_tiles <= INT_MAX / kMaxSplits, "too many output tiles for one launch");
    end = channel_tiles * token_tiles;
    last_band = (token_tiles - 1) / band_width.divisor;
    band_size = Divisor(band_width.divisor * channel_tiles);
    last_width = Divisor(token_tiles - last_band * band_width.divisor);
  }

  __host__ __device__ bool is_routed() const { return list != nullptr; }
  __host__ __device__ int most() const { return end; }
  __device__ int count() const { return is_routed() ? *listed : most(); }

  // Returns whether there is a tile at `first`. A kernel that awaits its list releases the next one only here, so that
  // all later ones find the lists complete as they start, and can fetch their weights early.
  __device__ bool await_list(int first) const {
    if (awaits_list) {
      await_previous_kernel();
      release_next_kernel();
    } else {
      __threadfence();  // drops what L1 may hold of an older list
    }
    prefetch(first);
    if (first < *listed) return true;
    await_previous_kernel();
    return false;
  }

  __device__ void prefetch(int index) const {
    if (is_routed() && index < most()) prefetch_line(list + index);
  }

  __device__ Tile operator[](int index) const { return is_routed() ? list[index] : dense(index); }
  __device__ int end_of(int index) const { return is_routed() ? list[index].end : m; }

  __device__ Tile dense(int index) const {
    if (token_tiles == 1) return {index * tile_strips, 0, 0, m};
    int band, within, row, column;
    band_size(band, within, index);
    (band == last_band ? last_width : band_width)(row, column, within);
    return {row * tile_strips, (band * band_width.divisor + column) * tile_tokens, 0, m};
  }
};

}  // namespace qlinear
