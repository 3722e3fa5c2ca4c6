// The torch ops: the only file that sees torch, and only its stable ABI. Schemas are in qlinear/kernels/ops.py.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <climits>
#include <optional>
#include <vector>

#include "common/device.h"
#include "common/gather.h"
#include "common/plan.h"

namespace qlinear {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;

DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Char: return DType::kInt8;
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float: return DType::kFloat32;
    default: throw std::runtime_error("qlinear: unsupported dtype");
  }
}

cudaStream_t current_stream(int device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

// The stable ABI reduces torch's exception to a bare failure. Batch-size searches look for these first words.
Tensor allocate(const Tensor& like, const std::vector<int64_t>& shape) {
  try {
    return torch::stable::new_empty(like, shape);
  } catch (const std::runtime_error&) {
    throw std::runtime_error(
        "CUDA out of memory. qlinear could not allocate a layer's output; torch logged the details.");
  }
}

// The data of a tensor that a kernel will index blindly.
template <typename T>
const T* checked_data(const Tensor& tensor, const char* name, int64_t bytes, int device, int alignment = 16) {
  STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device, "qlinear: ", name,
                  " is not on the input's device");
  STD_TORCH_CHECK(tensor.numel() * int64_t(tensor.element_size()) == bytes, "qlinear: ", name, " should hold ", bytes,
                  " bytes");
  const void* data = tensor.const_data_ptr();
  STD_TORCH_CHECK(tensor.is_contiguous() && reinterpret_cast<uintptr_t>(data) % alignment == 0, "qlinear: ", name,
                  " must be contiguous and aligned to ", alignment, " bytes");
  return static_cast<const T*>(data);
}

PackedWeight packed_weight(const Tensor& codes, const Tensor& groups, const Tensor& exponents, int n, int packed_k,
                           int64_t group_size, DType scale_type, DType zero_type, int device) {
  require(group_size >= 32 && group_size <= INT_MAX && (group_size & (group_size - 1)) == 0, "bad group size");
  require(scale_type > DType::kInt8, "scales must be floats");
  PackedWeight weight{};
  weight.scale_type = scale_type;
  weight.zero_type = zero_type;
  weight.strips = ceil_div(n, kStripChannels);
  weight.steps = ceil_div(packed_k, kStepColumns);
  weight.groups_per_step = ceil_div<int>(kStepColumns, group_size);
  weight.span_shift = __builtin_ctz(ceil_div<int>(group_size, kStepColumns));
  weight.zeros_offset = kStripChannels * size_of(scale_type);
  weight.group_bytes = weight.zeros_offset + kStripChannels * size_of(zero_type);
  weight.step_bytes = weight.strips * kBlockBytes;
  weight.span_bytes = weight.strips * weight.block_group_bytes();
  const int64_t steps = weight.steps, spans = ceil_div(weight.steps, 1 << weight.span_shift);
  weight.codes = checked_data<uint8_t>(codes, "codes", steps * weight.step_bytes, device);
  weight.groups = checked_data<uint8_t>(groups, "groups", spans * weight.span_bytes, device);
  weight.exponents = checked_data<int8_t>(exponents, "exponents", weight.strips * kStripChannels, device);
  return weight;
}

// The distance between rows, if the leading dimensions of x collapse into one and its columns are adjacent.
std::optional<int64_t> row_stride(const Tensor& x) {
  const auto sizes = x.sizes(), strides = x.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  int64_t stride = sizes.back(), rows = 1;
  for (int dim = int(sizes.size()) - 2; dim >= 0; --dim) {
    if (sizes[dim] == 1) continue;
    if (rows == 1) stride = strides[dim];
    else if (strides[dim] != stride * rows) return std::nullopt;
    rows *= sizes[dim];
  }
  return stride;
}

Tensor w4a16_linear(Tensor x, const Tensor& codes, const Tensor& groups, const Tensor& exponents,
                    const std::optional<Tensor>& columns, const std::optional<Tensor>& bias, int64_t n, int64_t k,
                    int64_t group_size, ScalarType scale_type, std::optional<ScalarType> zero_type,
                    const std::string& plan) {
  constexpr int64_t kMostTokens = 1 << 30, kMostFeatures = 1 << 24;  // so that offsets within a step fit 32 bits
  require(x.is_cuda() && x.dim() > 0 && x.sizes().back() == k, "the input must be a CUDA tensor of shape [..., K]");
  require(n > 0 && k > 0 && n <= kMostFeatures && k <= kMostFeatures && x.numel() / k <= kMostTokens,
          "M, N or K is out of range");
  const DType x_type = dtype_of(x.scalar_type());
  require(size_of(x_type) == 2, "the input must be bfloat16 or float16");
  const int device = x.get_device_index();
  const DeviceGuard guard(device);

  Problem problem{};
  problem.m = x.numel() / k;
  problem.n = n;
  problem.k = columns ? columns->numel() : ceil_div<int>(k, 8) * 8;
  problem.weight = packed_weight(codes, groups, exponents, n, problem.k, group_size, dtype_of(scale_type),
                                 zero_type ? dtype_of(*zero_type) : DType::kNone, device);
  if (bias) {
    problem.bias_type = dtype_of(bias->scalar_type());
    require(problem.bias_type > DType::kInt8, "the bias must be a float tensor");
    problem.bias =
        checked_data<void>(*bias, "bias", n * size_of(problem.bias_type), device, size_of(problem.bias_type));
  }
  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = n;
  Tensor y = allocate(x, shape);
  if (problem.m == 0) return y;
  problem.y = y.mutable_data_ptr();

  const std::optional<int64_t> stride = row_stride(x);
  if (!stride) x = torch::stable::contiguous(x);
  problem.x = x.const_data_ptr();
  problem.x_stride = stride.value_or(k);

  const cudaStream_t stream = current_stream(device);
  std::optional<Tensor> staged;
  if (columns || k % 8 != 0 || problem.x_stride % 8 != 0 || problem.x_stride < k ||
      reinterpret_cast<uintptr_t>(problem.x) % 16 != 0) {
    require(problem.k % 8 == 0, "columns must hold a multiple of 8 indices");
    staged = allocate(x, {problem.m, problem.k});
    const int32_t* order =
        columns ? checked_data<int32_t>(*columns, "columns", int64_t(problem.k) * 4, device) : nullptr;
    launch_gather({static_cast<const uint16_t*>(problem.x), problem.x_stride, int(k), order,
                   static_cast<uint16_t*>(staged->mutable_data_ptr()), problem.k, problem.m},
                  device, stream);
    problem.x = staged->const_data_ptr();
    problem.x_stride = problem.k;
  }

  run_plan(plan, x_type, problem, device, stream);
  return y;
}

// [SMs, shared bytes, Hopper code, clusters of 1, ..., clusters of 8]
std::vector<int64_t> describe_gpu(int64_t device) {
  const DeviceGuard guard(device);
  const DeviceTraits& traits = device_traits(device);
  std::vector<int64_t> description{traits.sm_count, traits.shared_bytes, traits.hopper};
  description.insert(description.end(), traits.clusters.begin(), traits.clusters.end());
  return description;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CUDA, library) { library.impl("w4a16_linear", TORCH_BOX(&w4a16_linear)); }

STABLE_TORCH_LIBRARY_IMPL(qlinear, CompositeExplicitAutograd, library) {
  library.impl("describe_gpu", TORCH_BOX(&describe_gpu));
}

}  // namespace qlinear
