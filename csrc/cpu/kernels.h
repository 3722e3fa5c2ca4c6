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
  const bool has_zeros = weight.zero_type != DType::kNone;
  if (weight.type == DType::kE4m3) each_run_as<PlainBlock<DType::kE4m3>>(weight, tile, use);
  else if (!weight.tiled) each_run_as<PlainBlock<DType::kInt8>>(weight, tile, use);
  else if (weight.factors) each_run_as<Fp4Block>(weight, tile, use);
  else if (weight.type == DType::kInt4 && has_zeros) each_run_as<IntegerBlock<4, true>>(weight, tile, use);
  else if (weight.type == DType::kInt4) each_run_as<IntegerBlock<4, false>>(weight, tile, use);
  else if (has_zeros) each_run_as<IntegerBlock<8, true>>(weight, tile, use);
  else each_run_as<IntegerBlock<8, false>>(weight, tile, use);
}

// A token's sums have one order, whatever the other tokens and the threads.
template <typename Count>
QLINEAR_INLINE void multiply_tokens(const Weight& weight, int64_t tile, const float* arranged, Count tokens, float* y) {
  Floats sums[kTileChannels * kTileTokens];
  std::memset(sums, 0, kTileChannels * tokens * sizeof(Floats));
  each_run(weight, tile, [&](int channel, int64_t column, const Run& run) {
    const float* x = arranged + column * tokens;
    for (int token = 0; token < tokens; ++token, x += kRunColumns) {
      Floats chains[2] = {run.steps[0] * load<Floats>(x), run.steps[1] * load<Floats>(x + kLanes)};  // one would stall
#pragma GCC unroll 8
      for (int i = 2; i < kRunVectors; ++i) chains[i % 2] += run.steps[i] * load<Floats>(x + i * kLanes);
      sums[channel * tokens + token] += (chains[0] + chains[1]) * run.scales;
    }
  });
  const int64_t first = tile * kTileChannels;
  for (int channel = 0; channel < kTileChannels && first + channel < weight.n; ++channel) {
    for (int token = 0; token < tokens; ++token) {
      const Floats sum = sums[channel * tokens + token];
      y[token * weight.n + first + channel] =
          ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
    }
  }
}

__attribute__((flatten)) void multiply(const Weight& weight, int64_t tile, const float* arranged, int64_t m, float* y) {
  if (m == 1) return multiply_tokens(weight, tile, arranged, std::integral_constant<int, 1>(), y);
  for (int64_t start = 0; start < m; start += kTileTokens) {
    const int tokens = std::min<int64_t>(kTileTokens, m - start);
    multiply_tokens(weight, tile, arranged + start * weight.width, tokens, y + start * weight.n);
  }
}

__attribute__((flatten)) void expand(const Weight& weight, int64_t tile, float* rows) {
  each_run(weight, tile, [rows, width = weight.width](int channel, int64_t column, const Run& run) {
#pragma GCC unroll 8
    for (int i = 0; i < kRunVectors; ++i) {
      const Floats weights = run.steps[i] * run.scales;
      std::memcpy(rows + channel * width + column + i * kLanes, &weights, sizeof weights);
    }
  });
}

}  // namespace
}  // namespace qlinear::cpu
