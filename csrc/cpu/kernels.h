// The CPU's kernels. Each instruction set has a file that includes this one.
#pragma once

#include "cpu/blocks.h"
#include "cpu/inputs.h"

namespace qlinear::cpu {
namespace {

// Calls use(channel within the tile, first column, weights) for all of a tile, and for its last strip's padding.
template <typename Block, typename Use>
QLINEAR_INLINE void each_run_as(const Weight& weight, int64_t tile, Use use) {
  const int64_t first = tile * kTileChannels, channels = std::min<int64_t>(kTileChannels, weight.n - first);
  for (int64_t start = 0; start < weight.width; start += kStepColumns) {
    for (int strip_start = 0; strip_start < channels; strip_start += kStripChannels) {
      const Block block(weight, (first + strip_start) / kStripChannels, start / kStepColumns);
      for (int half = 0; half < 2 && start + half * kRunColumns < weight.width; ++half) {
        for (int channel = 0; channel < kStripChannels; channel += 2) {
          Run run;
          block.template decode<0>(half, channel, run);
          use(strip_start + channel, start + half * kRunColumns, run);
          block.template decode<1>(half, channel + 1, run);
          use(strip_start + channel + 1, start + half * kRunColumns, run);
        }
      }
    }
  }
}

template <typename Use>
QLINEAR_INLINE void each_run(const Weight& weight, int64_t tile, Use use) {
  if (weight.type == DType::kE4m3) each_run_as<PlainBlock<DType::kE4m3>>(weight, tile, use);
  else if (!weight.tiled) each_run_as<PlainBlock<DType::kInt8>>(weight, tile, use);
  else if (weight.type == DType::kInt4) each_run_as<IntegerBlock<4>>(weight, tile, use);
  else if (weight.type == DType::kInt8) each_run_as<IntegerBlock<8>>(weight, tile, use);
  else each_run_as<Fp4Block>(weight, tile, use);
}

// A token's sums have one order, whatever the other tokens and the threads.
__attribute__((flatten)) void multiply(const Weight& weight, int64_t tile, const float* arranged, int64_t m,
                                       const float* bias, float* y) {
  const int64_t first = tile * kTileChannels, width = weight.width;
  for (int64_t start = 0; start < m; start += kTileTokens) {
    const int tokens = std::min<int64_t>(kTileTokens, m - start);
    Floats sums[kTileChannels * kTileTokens];
    std::memset(sums, 0, kTileChannels * tokens * sizeof(Floats));
    each_run(weight, tile, [&](int channel, int64_t column, const Run& run) {
      const float* x = arranged + start * width + column;
#pragma GCC unroll 1
      for (int token = 0; token < tokens; ++token, x += width) {
        Floats sum = run[0] * load<Floats>(x);
#pragma GCC unroll 8
        for (int i = 1; i < kRunVectors; ++i) sum += run[i] * load<Floats>(x + i * kLanes);
        sums[channel * tokens + token] += sum;
      }
    });
    for (int channel = 0; channel < kTileChannels && first + channel < weight.n; ++channel) {
      for (int token = 0; token < tokens; ++token) {
        const Floats lanes = sums[channel * tokens + token];
        const float sum =
            ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
        y[(start + token) * weight.n + first + channel] = bias ? sum + bias[first + channel] : sum;
      }
    }
  }
}

__attribute__((flatten)) void expand(const Weight& weight, int64_t tile, float* rows) {
  each_run(weight, tile, [rows, width = weight.width](int channel, int64_t column, const Run& run) {
#pragma GCC unroll 8
    for (int i = 0; i < kRunVectors; ++i)
      std::memcpy(rows + channel * width + column + i * kLanes, &run[i], sizeof(Floats));
  });
}

}  // namespace
}  // namespace qlinear::cpu
