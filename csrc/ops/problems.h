// From a layer's tensors to a Problem, and on to its kernel.
#pragma once

#include <cstdlib>
#include <tuple>

#include "common/plan.h"
#include "common/quantize.h"
#include "ops/tensors.h"

namespace qlinear {

constexpr int64_t kMostTokens = 1 << 30, kMostFeatures = 1 << 24;  // so that offsets within a step fit 32 bits

// Layout in qlinear/kernels/layout.py, field for field.
struct Layout {
  int64_t n, k;
  DType weight_type;
  bool tiled;
  int64_t block_rows, group_size;
  DType scale_type, zero_type;
  ActivationRule rule;

  explicit Layout(const std::string& text) {
    char* cursor = const_cast<char*>(text.c_str());
    const auto next = [&] {
      require(*cursor != '\0', "malformed layout");
      return std::strtoll(cursor, &cursor, 10);
    };
    n = next(), k = next(), weight_type = DType(next()), tiled = next();
    block_rows = next(), group_size = next(), scale_type = DType(next()), zero_type = DType(next());
    rule = {DType(next()), Scope(next()), next() != 0};
    require(*cursor == '\0' && block_rows > 0 && block_rows <= INT_MAX && has_valid_groups(), "malformed layout");
  }

  bool has_valid_groups() const {
    if (weight_type == DType::kMxfp4) return group_size == 32 && scale_type == DType::kE8m0;
    if (weight_type == DType::kNvfp4) return group_size == 16 && scale_type == DType::kE4m3;
    return group_size >= kMinGroupColumns && group_size <= INT_MAX && (group_size & (group_size - 1)) == 0 &&
           is_float(scale_type);
  }

  // Where no kernel takes e4m3 activations, they stay 16-bit, and the layer has said so.
  ActivationRule rule_on(const DeviceTraits& traits) const {
    return rule.type != DType::kE4m3 || traits.fp8 ? rule : ActivationRule{};
  }
};

inline Problem sized_problem(int64_t m, int64_t n, int64_t k, const MaybeTensor& bias, int device) {
  require(n > 0 && k > 0 && n <= kMostFeatures && k <= kMostFeatures && m <= kMostTokens, "M, N or K is out of range");
  Problem problem{};
  problem.m = m;
  problem.n = n;
  problem.strips = ceil_div<int>(n, kStripChannels);
  problem.steps = ceil_div<int>(k, kStepColumns);
  if (bias) {
    problem.bias_type = float_type(bias->scalar_type());
    problem.bias = checked_data<void>(bias, "bias", n * size_of(problem.bias_type), device, size_of(problem.bias_type));
  }
  return problem;
}

inline TiledWeight sized_weight(const Layout& layout) {
  TiledWeight weight{};
  weight.scale_type = layout.scale_type;
  weight.zero_type = layout.zero_type;
  weight.block_bytes = kStripChannels * kStepColumns / (layout.weight_type == DType::kInt8 ? 1 : 2);
  const int groups_per_record = is_fp4(layout.weight_type) ? 2 : 1;
  weight.groups_per_step = ceil_div<int>(kStepColumns, groups_per_record * layout.group_size);
  weight.span_shift = __builtin_ctz(ceil_div<int>(layout.group_size, kStepColumns));
  weight.zeros_offset = kStripChannels * groups_per_record * size_of(layout.scale_type);
  weight.group_bytes = weight.zeros_offset + kStripChannels * size_of(layout.zero_type);
  return weight;
}

inline TiledWeight tiled_weight(const Problem& problem, const Layout& layout, const Tensor& codes, const Tensor& groups,
                                const MaybeTensor& channels, int device) {
  TiledWeight weight = sized_weight(layout);
  const int64_t strips = problem.strips, spans = ceil_div(problem.steps, 1 << weight.span_shift);
  std::tie(weight.codes, weight.step_bytes) =
      checked_rows(codes, "codes", problem.steps, strips * weight.block_bytes, device);
  std::tie(weight.groups, weight.span_bytes) =
      checked_rows(groups, "groups", spans, strips * weight.block_group_bytes(), device);
  const int channel_bytes = is_fp4(layout.weight_type) ? sizeof(float) : sizeof(int8_t);
  weight.channels = checked_data<void>(channels, "channels", strips * kStripChannels * channel_bytes, device);
  return weight;
}

// An 8-bit matrix and its fp32 scales, both contiguous. A scale spans one step, or else all of K.
inline Operand plain_operand(const Tensor& values, const Tensor& scales, DType type, int rows, int columns,
                             int64_t block_rows, bool per_step, int device) {
  require(block_rows > 0 && columns % 16 == 0, "malformed operand");
  Operand operand{checked_data<void>(values, "codes", int64_t(rows) * columns, device), type, rows, columns, columns};
  const int per_block = per_step ? ceil_div(columns, kStepColumns) : 1;
  const int64_t bytes = ceil_div<int64_t>(rows, block_rows) * per_block * sizeof(float);
  operand.scales = {checked_data<float>(scales, "scales", bytes, device, sizeof(float)),
                    int(std::min<int64_t>(block_rows, INT_MAX)), per_block, per_block > 1};
  return operand;
}

// Gives the problem a layer's weight, and its way of quantizing x.
inline void attach_weight(Problem& problem, const Layout& layout, const Tensor& codes, const Tensor& groups,
                          const MaybeTensor& channels, int device) {
  problem.weight_is_constant = true;
  problem.rule = layout.rule_on(device_traits(device));
  if (layout.tiled) {
    problem.tiled = tiled_weight(problem, layout, codes, groups, channels, device);
    return;
  }
  problem.plain = plain_operand(codes, groups, layout.weight_type, problem.n, round_up<int>(layout.k, 16),
                                layout.block_rows, layout.group_size == kStepColumns, device);
  if (layout.rule.asymmetric)
    problem.weight_sums = checked_data<float>(channels, "channels", layout.n * sizeof(float), device);
}

// Quantizes problem.x, which is `x`, unless the kernel does that itself.
inline void multiply(Problem problem, const Choice& choice, const Tensor& x, int device, cudaStream_t stream) {
  const Form form = choice.entry.form;
  require(form == Form::kWide || (form == Form::kUnordered) == (problem.rule.type == DType::kNone),
          "this kernel is for a scheme with other activations");
  MaybeTensor scratch;
  if (problem.rule.type != DType::kNone && form != Form::kRaw) {
    scratch = allocate(x, {quantize_scratch_bytes(problem, form)}, ScalarType::Byte);
    quantize_activations(problem, form, static_cast<uint8_t*>(scratch->mutable_data_ptr()), device, stream);
  }
  choice.run(problem, device, stream);
}

}  // namespace qlinear
