// The op of a single layer, on a CPU. Its schema is in qlinear/kernels/ops.py, and its plan in cpu.py.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <memory>
#include <vector>

#include "cpu/tensors.h"

namespace qlinear::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 15;                           // fewer do not repay waking a thread
constexpr int64_t kExpandedElements = 1 << 20, kExpandedRows = 256;  // at a time; and the unit of their rows

template <typename Work>
void in_parallel(int64_t count, int64_t elements_each, Work work) {
  torch::stable::parallel_for(0, count, count_of(kTaskElements, elements_each), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) work(index);
  });
}

// Calls `use` with the data of a contiguous tensor, as its own type.
template <typename Use>
void with_floats(const Tensor& tensor, const char* name, int64_t count, Use use) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float: return use(checked_data<float>(tensor, name, count));
    case ScalarType::Half: return use(checked_data<torch::headeronly::Half>(tensor, name, count));
    case ScalarType::BFloat16: return use(checked_data<torch::headeronly::BFloat16>(tensor, name, count));
    default: STD_TORCH_CHECK(false, "qlinear: ", name, " must be bfloat16, float16 or float32");
  }
}

// Not stable::empty, which looks its op up by name at every call.
Tensor allocate(const std::vector<int64_t>& shape, ScalarType type) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  const int32_t dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

Tensor matrix_at(float* data, std::array<int64_t, 2> shape, std::array<int64_t, 2> strides) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(
      data, 2, shape.data(), strides.data(), 0, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

struct Release {
  void operator()(float* data) const { ::operator delete(data, std::align_val_t(64)); }
};
using Buffer = std::unique_ptr<float[], Release>;

Buffer buffer_of(int64_t count) {
  return Buffer(static_cast<float*>(::operator new(count * sizeof(float), std::align_val_t(64))));
}

// Of the rows that are finite.
template <typename T>
float peak_of(const T* x, int64_t m, int64_t k) {
  float peak = 0;
  for (const T* row = x; row < x + m * k; row += k) {
    if (std::all_of(row, row + k, [](float value) { return std::isfinite(value); }))
      for (int64_t i = 0; i < k; ++i) peak = std::max(peak, std::abs(float(row[i])));
  }
  return peak;
}

Buffer arranged(const Kernels& kernels, const Weight& weight, Inputs inputs, const Tensor& x, int64_t m,
                int64_t tile_tokens) {
  Buffer result = buffer_of(m * weight.width);
  with_floats(x, "the input", m * inputs.k, [&, k = inputs.k](const auto* rows) {
    if (inputs.scope == Scope::kTensor) inputs.peak = peak_of(rows, m, k);
    in_parallel(m, 4 * k, [&](int64_t token) {
      const int64_t first = token - token % tile_tokens, stride = std::min(tile_tokens, m - first) * kRunColumns;
      std::vector<float> row(rows + token * k, rows + (token + 1) * k);
      kernels.arrange(weight, inputs, row.data(), &result[first * weight.width + (token - first) * kRunColumns],
                      stride);
    });
  });
  return result;
}

// Expands some rows at a time, for torch's own product.
void multiply_by_gemm(const Kernels& kernels, const Weight& weight, float* x, int64_t m, float* sums) {
  const int64_t width = weight.width, rows = kExpandedRows * count_of(kExpandedElements, kExpandedRows * width);
  // Kept, since fresh pages would cost more than expanding does.
  thread_local Buffer scratch;
  thread_local int64_t capacity = 0;
  if (capacity < rows * width) scratch = buffer_of(rows * width), capacity = rows * width;
  for (int64_t start = 0; start < weight.n; start += rows) {
    const int64_t count = std::min(rows, weight.n - start);
    in_parallel(count_of(count, kTileChannels), kTileChannels * width, [&, expanded = scratch.get()](int64_t tile) {
      kernels.expand(weight, start / kTileChannels + tile, expanded + tile * kTileChannels * width);
    });
    TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_mm_out(matrix_at(sums + start, {m, count}, {weight.n, 1}).get(),
                                                 matrix_at(x, {m, width}, {width, 1}).get(),
                                                 matrix_at(scratch.get(), {width, count}, {1, width}).get()));
  }
}

// Adds the bias, and rounds once.
void finish(float* sums, int64_t m, int64_t n, const MaybeTensor& bias, const Tensor& y) {
  std::vector<float> added;
  if (bias)
    with_floats(torch::stable::contiguous(*bias), "bias", n, [&](const auto* data) { added.assign(data, data + n); });
  with_floats(y, "the output", m * n, [&](const auto* data) {
    auto* const out = static_cast<std::decay_t<decltype(*data)>*>(y.mutable_data_ptr());
    in_parallel(m, n, [&](int64_t token) {
      float* const row = sums + token * n;
      for (size_t i = 0; i < added.size(); ++i) row[i] += added[i];
      if (static_cast<void*>(out) != sums) std::copy(row, row + n, out + token * n);
    });
  });
}

const Kernels& kernels_for(bool allows_avx2) {
#ifdef __x86_64__
  if (allows_avx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kPortable;
}

Tensor linear(Tensor x, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
              const MaybeTensor& columns, const MaybeTensor& input_range, const MaybeTensor& bias,
              const std::string& layout_text, const std::string& plan) {
  const Layout layout(layout_text);
  const Weight weight = weight_of(codes, groups, channels, columns, layout);
  STD_TORCH_CHECK(x.dim() > 0 && layout[kK] > 0 && x.sizes().back() == layout[kK],
                  "qlinear: the input must be [..., K]");
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = weight.n;
  Tensor y = allocate(shape, x.scalar_type());
  const int64_t m = x.numel() / layout[kK];
  if (m == 0) return y;
  if (!x.is_contiguous()) x = torch::stable::contiguous(x);

  char* rest;
  const bool is_direct = m <= std::strtoll(plan.c_str(), &rest, 10);
  const Kernels& kernels = kernels_for(std::strtol(rest, nullptr, 10));
  const Buffer rows =
      arranged(kernels, weight, inputs_of(columns, input_range, layout), x, m, is_direct ? kTileTokens : 1);
  const Buffer wide = x.scalar_type() == ScalarType::Float ? nullptr : buffer_of(m * weight.n);
  float* const sums = wide ? wide.get() : static_cast<float*>(y.mutable_data_ptr());
  if (is_direct) {
    in_parallel(count_of(weight.n, kTileChannels), kTileChannels * weight.width,
                [&](int64_t tile) { kernels.multiply(weight, tile, rows.get(), m, sums); });
  } else {
    multiply_by_gemm(kernels, weight, rows.get(), m, sums);
  }
  if (bias || wide) finish(sums, m, weight.n, bias, y);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CPU, library) { library.impl("linear", TORCH_BOX(&linear)); }

}  // namespace qlinear::cpu
