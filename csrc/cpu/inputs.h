// Quantizes a row of x as qlinear/activations.py does, to the bit, and puts it in the weight's order.
#pragma once

#include "cpu/blocks.h"

namespace qlinear::cpu {
namespace {

// Adding a number whose last place is the spacing of the codes rounds to the nearest, and ties to the even one.
template <DType kType>
QLINEAR_INLINE float nearest(float steps) {
  constexpr float kLow = kType == DType::kInt8 ? -128 : -448, kHigh = kType == DType::kInt8 ? 127 : 448;
  steps = steps < kLow ? kLow : steps > kHigh ? kHigh : steps;
  const uint32_t binade = bits_as<uint32_t>(steps) & 0x7f800000u, least_normal = 121u << 23;
  const uint32_t last_place = (binade < least_normal ? least_normal : binade) - (3u << 23);
  const float shift = kType == DType::kInt8 ? 0x1.8p23f : bits_as<float>(last_place + (23u << 23) + (1u << 22));
  return (steps + shift) - shift;
}

template <DType kType>
void quantize(const Inputs& inputs, float* x, int64_t count) {
  // As integers, magnitudes keep their order, and a NaN is above infinity.
  int32_t most_above = 0, most_below = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int32_t bits = bits_as<int32_t>(x[i]), negated = bits ^ INT32_MIN;
    most_above = bits > most_above ? bits : most_above, most_below = negated > most_below ? negated : most_below;
  }
  const float above = bits_as<float>(most_above), below = bits_as<float>(most_below);
  float scale = inputs.scale, zero = inputs.zero;
  if (inputs.scope != Scope::kStatic) {
    const float span = inputs.asymmetric ? above + below : std::max(above, below);
    const float levels = kType == DType::kE4m3 ? 448 : inputs.asymmetric ? 255 : 127;
    scale = std::max((inputs.scope == Scope::kTensor ? inputs.peak : span) / levels, FLT_MIN);
    zero = inputs.asymmetric ? std::nearbyint(below / scale) - 128 : 0;
    if (std::isinf(above) || std::isinf(below)) scale = NAN;
  }
  if (std::isnan(above) || std::isnan(below)) scale = NAN;
  for (int64_t i = 0; i < count; ++i) x[i] = (nearest<kType>(x[i] / scale + zero) - zero) * scale;
}

void arrange(const Weight& weight, const Inputs& inputs, float* x, float* arranged, int64_t stride) {
  if (inputs.type != DType::kNone) {
    const auto quantize_run = inputs.type == DType::kInt8 ? quantize<DType::kInt8> : quantize<DType::kE4m3>;
    const int64_t width = inputs.scope == Scope::kGroup ? kStepColumns : inputs.k;
    for (int64_t at = 0; at < inputs.k; at += width) quantize_run(inputs, x + at, std::min(width, inputs.k - at));
  }
  int order[kRunColumns];
  for (int place = 0; place < kRunColumns; ++place) order[place] = column_at(weight, place);
  for (int64_t run = 0; run < weight.width; run += kRunColumns, arranged += stride) {
    for (int place = 0; place < kRunColumns; ++place) {
      int64_t column = run + order[place];
      if (inputs.columns) column = column < inputs.sorted_columns ? inputs.columns[column] : -1;
      arranged[place] = uint64_t(column) < uint64_t(inputs.k) ? x[column] : 0;
    }
  }
}

}  // namespace
}  // namespace qlinear::cpu
