// From a layer's tensors to checked pointers.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <string>
#include <tuple>

#include "cpu/problem.h"

namespace qlinear::cpu {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Those of Layout in qlinear/kernels/layout.py.
enum Field { kN, kK, kWeights, kTiled, kBlockRows, kGroupSize, kScales, kZeros, kInputs, kScope, kAsymmetric, kFields };

struct Layout : std::array<int64_t, kFields> {
  explicit Layout(const std::string& text) {
    char* cursor = const_cast<char*>(text.c_str());
    for (int64_t& field : *this) field = std::strtoll(cursor, &cursor, 10);
    STD_TORCH_CHECK(*cursor == '\0', "qlinear: malformed layout");
  }
};

constexpr int64_t kMostFeatures = 1 << 24;

inline int64_t count_of(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

inline int size_of(DType type) {
  const bool is_half = type == DType::kFloat16 || type == DType::kBFloat16;
  return type == DType::kNone ? 0 : type == DType::kFloat32 ? 4 : is_half ? 2 : 1;
}

// The data of a tensor that a kernel will index blindly.
template <typename T>
const T* checked_data(const MaybeTensor& tensor, const char* name, int64_t count) {
  STD_TORCH_CHECK(tensor && tensor->is_cpu() && tensor->is_contiguous() &&
                      tensor->numel() * int64_t(tensor->element_size()) == count * int64_t(sizeof(T)),
                  "qlinear: ", name, " should hold ", count * sizeof(T), " contiguous bytes on the CPU");
  return static_cast<const T*>(tensor->const_data_ptr());
}

// The same for rows of bytes that may lie apart, as in a view of a merged layer. Returns their stride too.
inline std::pair<const uint8_t*, int64_t> checked_rows(const Tensor& tensor, const char* name, int64_t rows,
                                                       int64_t bytes) {
  if (tensor.is_contiguous()) return {checked_data<uint8_t>(tensor, name, rows * bytes), bytes};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t inner = 1;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    inner = sizes[dim] == 1 || strides[dim] == inner ? inner * sizes[dim] : 0;
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.element_size() == 1 && sizes[0] == rows && inner == bytes,
                  "qlinear: ", name, " should hold contiguous rows of ", bytes, " bytes on the CPU");
  return {static_cast<const uint8_t*>(tensor.const_data_ptr()), strides[0]};
}

inline Weight weight_of(const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
                        const MaybeTensor& columns, const Layout& layout) {
  const int64_t n = layout[kN], k = columns ? columns->numel() : layout[kK], group_size = layout[kGroupSize];
  Weight weight{DType(layout[kWeights]), DType(layout[kScales]), DType(layout[kZeros]), layout[kTiled] != 0, n};
  const bool is_fp4 = weight.type == DType::kMxfp4 || weight.type == DType::kNvfp4;
  const bool is_integer = weight.type == DType::kInt4 || weight.type == DType::kInt8;
  const int64_t record_columns = is_fp4 ? 2 * group_size : group_size;
  STD_TORCH_CHECK(std::min({n, k, layout[kBlockRows]}) > 0 && std::max({n, k, layout[kBlockRows]}) <= kMostFeatures &&
                      (group_size & (group_size - 1)) == 0 && record_columns >= (weight.tiled ? 32 : kStepColumns) &&
                      (weight.tiled ? is_integer || (is_fp4 && size_of(weight.scale_type) == 1) : !is_fp4),
                  "qlinear: malformed layout");
  weight.width = count_of(k, kRunColumns) * kRunColumns, weight.block_rows = layout[kBlockRows];
  weight.span_shift = __builtin_ctzll(count_of(record_columns, kStepColumns));
  const int64_t strips = count_of(n, kStripChannels), steps = count_of(k, kStepColumns);
  const int64_t spans = count_of(steps, int64_t(1) << weight.span_shift);
  if (!weight.tiled) {
    weight.code_stride = count_of(k, 16) * 16, weight.group_stride = spans * sizeof(float);
    weight.codes = checked_data<uint8_t>(codes, "codes", n * weight.code_stride);
    weight.groups = checked_data<uint8_t>(groups, "groups", count_of(n, weight.block_rows) * weight.group_stride);
    return weight;
  }
  weight.records = count_of(kStepColumns, record_columns);
  weight.record_bytes = kStripChannels * (is_fp4 ? 2 : size_of(weight.scale_type) + size_of(weight.zero_type));
  const int64_t block_bytes = kStripChannels * kStepColumns / (weight.type == DType::kInt8 ? 1 : 2);
  std::tie(weight.codes, weight.code_stride) = checked_rows(codes, "codes", steps, strips * block_bytes);
  std::tie(weight.groups, weight.group_stride) =
      checked_rows(groups, "groups", spans, strips * weight.records * weight.record_bytes);
  if (is_fp4) weight.factors = checked_data<uint8_t>(channels, "channels", strips * kStripChannels * sizeof(float));
  return weight;
}

inline Inputs inputs_of(const MaybeTensor& columns, const MaybeTensor& input_range, const Layout& layout) {
  Inputs inputs{DType(layout[kInputs]), Scope(layout[kScope]), layout[kAsymmetric] != 0, layout[kK]};
  if (inputs.scope == Scope::kStatic) {
    const uint8_t* range = checked_data<uint8_t>(input_range, "input_range", 2 * sizeof(float));
    std::memcpy(&inputs.scale, range, sizeof(float)), std::memcpy(&inputs.zero, range + sizeof(float), sizeof(float));
  }
  if (columns) inputs.columns = checked_data<int32_t>(columns, "columns", inputs.sorted_columns = columns->numel());
  return inputs;
}

}  // namespace qlinear::cpu
