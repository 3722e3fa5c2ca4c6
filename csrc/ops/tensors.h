// Tensors as checked pointers. Only this folder sees torch, and only its stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <climits>
#include <optional>
#include <utility>
#include <vector>

#include "common/problem.h"

namespace qlinear {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;
using MaybeTensor = std::optional<Tensor>;

inline DType float_type(ScalarType type) {
  switch (type) {
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float: return DType::kFloat32;
    default: throw std::runtime_error("qlinear: expected bfloat16, float16 or float32");
  }
}

inline cudaStream_t current_stream(int device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

// The stable ABI reduces torch's exception to a bare failure. Batch-size searches look for these first words.
inline Tensor allocate(const Tensor& like, const std::vector<int64_t>& shape, ScalarType type) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim > 0; --dim)
    strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  // Not new_empty, which looks its op up by name at every call.
  AtenTensorHandle handle;
  const int32_t dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  if (aoti_torch_empty_strided(shape.size(), shape.data(), strides.data(), dtype, aoti_torch_device_type_cuda(),
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("CUDA out of memory. qlinear could not allocate for a layer; torch logged the details.");
  }
  return Tensor(handle);
}

// The data of a tensor that a kernel will index blindly.
template <typename T>
const T* checked_data(const MaybeTensor& tensor, const char* name, int64_t bytes, int device, int alignment = 16) {
  STD_TORCH_CHECK(tensor && tensor->is_cuda() && tensor->get_device_index() == device, "qlinear: ", name,
                  " is not on the input's device");
  STD_TORCH_CHECK(tensor->numel() * int64_t(tensor->element_size()) == bytes, "qlinear: ", name, " should hold ", bytes,
                  " bytes");
  const void* data = tensor->const_data_ptr();
  STD_TORCH_CHECK(tensor->is_contiguous() && reinterpret_cast<uintptr_t>(data) % alignment == 0, "qlinear: ", name,
                  " must be contiguous and aligned to ", alignment, " bytes");
  return static_cast<const T*>(data);
}

// The same for [rows, ...] bytes whose rows may lie apart, as they do in a view of some channels of a merged layer.
inline std::pair<const uint8_t*, unsigned> checked_rows(const Tensor& tensor, const char* name, int64_t rows,
                                                        int64_t row_bytes, int device) {
  if (tensor.is_contiguous()) return {checked_data<uint8_t>(tensor, name, rows * row_bytes, device), row_bytes};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t inner = 1;
  for (size_t dim = sizes.size() - 1; dim > 0; --dim)
    inner = sizes[dim] == 1 || strides[dim] == inner ? inner * sizes[dim] : 0;
  const auto* data = static_cast<const uint8_t*>(tensor.const_data_ptr());
  STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device && tensor.element_size() == 1 &&
                      sizes[0] == rows && inner == row_bytes && strides[0] >= row_bytes && strides[0] <= UINT_MAX &&
                      (reinterpret_cast<uintptr_t>(data) | strides[0]) % 16 == 0,
                  "qlinear: ", name, " must be contiguous and aligned rows of ", row_bytes,
                  " bytes on the input's device");
  return {data, strides[0]};
}

}  // namespace qlinear
