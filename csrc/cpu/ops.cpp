// The CPU's ops, on float32. Schemas are in qlinear/kernels/cpu.py.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "cpu/problem.h"

namespace qlinear::cpu {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::parallel_for;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using Layout = std::vector<int64_t>;

// Those of Layout in qlinear/kernels/layout.py.
enum Field { kN, kK, kWeights, kTiled, kBlockRows, kGroupSize, kScales, kZeros, kInputs, kScope, kAsymmetric, kFields };

constexpr int64_t kTaskElements = 1 << 15;  // fewer do not repay waking a thread
constexpr int64_t kMostFeatures = 1 << 24;

int64_t count_of(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }

int size_of(DType type) {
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
std::pair<const uint8_t*, int64_t> checked_rows(const Tensor& tensor, const char* name, int64_t rows, int64_t bytes) {
  if (tensor.is_contiguous()) return {checked_data<uint8_t>(tensor, name, rows * bytes), bytes};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t inner = 1;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    inner = sizes[dim] == 1 || strides[dim] == inner ? inner * sizes[dim] : 0;
  STD_TORCH_CHECK(tensor.is_cpu() && tensor.element_size() == 1 && sizes[0] == rows && inner == bytes,
                  "qlinear: ", name, " should hold contiguous rows of ", bytes, " bytes on the CPU");
  return {static_cast<const uint8_t*>(tensor.const_data_ptr()), strides[0]};
}

Weight weight_of(const Tensor& codes, const Tensor& groups, const MaybeTensor& channels, const MaybeTensor& columns,
                 const Layout& layout) {
  STD_TORCH_CHECK(layout.size() == kFields, "qlinear: malformed layout");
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

// Of the rows that are finite.
float peak_of(const float* x, int64_t m, int64_t k) {
  float peak = 0;
  for (int64_t row = 0; row < m; ++row) {
    uint32_t most = 0, bits;
    for (int64_t i = 0; i < k; ++i) std::memcpy(&bits, x + row * k + i, 4), most = std::max(most, bits & 0x7fffffffu);
    float magnitude;
    std::memcpy(&magnitude, &most, 4);
    if (std::isfinite(magnitude)) peak = std::max(peak, magnitude);
  }
  return peak;
}

Tensor allocate(const std::vector<int64_t>& shape) {
  return torch::stable::empty(shape, ScalarType::Float, std::nullopt,
                              torch::stable::Device(torch::headeronly::DeviceType::CPU));
}
float* floats_of(const Tensor& tensor) { return static_cast<float*>(tensor.mutable_data_ptr()); }
const Kernels& kernels(bool has_avx2) { return has_avx2 ? kAvx2 : kPortable; }

Tensor arranged(const Tensor& x, const Weight& weight, const MaybeTensor& columns, const MaybeTensor& input_range,
                const Layout& layout, bool has_avx2) {
  const int64_t k = layout[kK];
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float && x.dim() > 0 && k > 0 && x.sizes().back() == k,
                  "qlinear: the input must be a float32 tensor of shape [..., K]");
  const int64_t m = x.numel() / k;
  const float* rows = checked_data<float>(x, "the input", m * k);
  Inputs inputs{DType(layout[kInputs]), Scope(layout[kScope]), layout[kAsymmetric] != 0};
  inputs.k = k;
  if (inputs.scope == Scope::kStatic) {
    const uint8_t* range = checked_data<uint8_t>(input_range, "input_range", 2 * sizeof(float));
    std::memcpy(&inputs.scale, range, sizeof(float)), std::memcpy(&inputs.zero, range + sizeof(float), sizeof(float));
  }
  if (inputs.scope == Scope::kTensor) inputs.peak = peak_of(rows, m, k);
  if (columns) inputs.columns = checked_data<int32_t>(columns, "columns", inputs.sorted_columns = columns->numel());
  Tensor result = allocate({m, weight.width});
  float* const out = floats_of(result);
  parallel_for(0, m, count_of(kTaskElements, 4 * k), [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(inputs.type == DType::kNone ? 0 : k);
    for (int64_t row = begin; row < end; ++row)
      kernels(has_avx2).arrange(weight, inputs, rows + row * k, scratch.data(), out + row * weight.width);
  });
  return result;
}

template <typename Work>
void each_tile(const Weight& weight, int64_t first, int64_t last, Work work) {
  parallel_for(first, last, count_of(kTaskElements, kTileChannels * weight.width), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) work(tile);
  });
}

Tensor direct(const Tensor& x, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
              const MaybeTensor& columns, const MaybeTensor& input_range, const MaybeTensor& bias, const Layout& layout,
              bool has_avx2) {
  const Weight weight = weight_of(codes, groups, channels, columns, layout);
  const Tensor inputs = arranged(x, weight, columns, input_range, layout, has_avx2);
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = weight.n;
  Tensor y = allocate(shape);
  const float *rows = floats_of(inputs), *added = bias ? checked_data<float>(bias, "bias", weight.n) : nullptr;
  float* const out = floats_of(y);
  each_tile(weight, 0, count_of(weight.n, kTileChannels),
            [&, m = inputs.size(0)](int64_t tile) { kernels(has_avx2).multiply(weight, tile, rows, m, added, out); });
  return y;
}

Tensor arrange(const Tensor& x, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
               const MaybeTensor& columns, const MaybeTensor& input_range, const Layout& layout, bool has_avx2) {
  return arranged(x, weight_of(codes, groups, channels, columns, layout), columns, input_range, layout, has_avx2);
}

// Up to `count` rows of the weight, and some padding after the last one.
Tensor expand(const Tensor& codes, const Tensor& groups, const MaybeTensor& channels, const MaybeTensor& columns,
              const Layout& layout, int64_t start, int64_t count, bool has_avx2) {
  const Weight weight = weight_of(codes, groups, channels, columns, layout);
  STD_TORCH_CHECK(start >= 0 && start < weight.n && start % kTileChannels == 0 && count > 0, "qlinear: no such rows");
  const int64_t first = start / kTileChannels, tiles = count_of(std::min(count, weight.n - start), kTileChannels);
  Tensor rows = allocate({tiles * kTileChannels, weight.width});
  each_tile(weight, first, first + tiles, [&, out = floats_of(rows)](int64_t tile) {
    kernels(has_avx2).expand(weight, tile, out + (tile - first) * kTileChannels * weight.width);
  });
  return rows;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CPU, library) {
  library.impl("cpu_direct", TORCH_BOX(&direct));
  library.impl("cpu_arrange", TORCH_BOX(&arrange));
  library.impl("cpu_expand", TORCH_BOX(&expand));
}

}  // namespace qlinear::cpu
