// Many tokens by way of torch's own product, on a few of the weight's rows at a time. qlinear/kernels/expansion.py
// decides where that pays.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>

#include <array>
#include <cstdlib>
#include <string>

#include "common/expand.h"
#include "ops/tensors.h"

namespace qlinear {

constexpr int64_t kMostExpandedBytes = 128 << 20;  // as in expansion.py
constexpr int kExpandedStrips = 16;                // the widest tile of a library's kernels

// A plan may end with "|smallest_m holds_fp16". The product adds only a bias of x's own type.
inline bool expands(const std::string& plan, const Problem& problem) {
  const size_t bar = plan.rfind('|');
  if (bar == std::string::npos || problem.rule.type != DType::kNone) return false;
  char* rest;
  return problem.m >= std::strtol(plan.c_str() + bar + 1, &rest, 10) &&
         (problem.x.type == DType::kBFloat16 || std::strtol(rest, nullptr, 10) != 0) &&
         (problem.bias == nullptr || problem.bias_type == problem.x.type);
}

inline void multiply_expanded(const Problem& problem, DType weight_type, const Tensor& x, int device,
                              cudaStream_t stream) {
  const int64_t width = problem.steps * kStepColumns, strip_bytes = kStripChannels * width * 2;
  // Where x was copied, it has zeros past K.
  const int64_t k = problem.x.columns;
  const int room = std::max<int64_t>(1, kMostExpandedBytes / strip_bytes);
  const int unit = room >= kExpandedStrips ? kExpandedStrips : 1, parts = ceil_div(problem.strips, room / unit * unit);
  const int strips = std::min(problem.strips, round_up(ceil_div(problem.strips, parts), unit));
  const Tensor scratch = allocate(x, {strips * kStripChannels, width}, x.scalar_type());

  const int32_t dtype = problem.x.type == DType::kBFloat16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float16();
  const auto view = [&](const void* data, int64_t offset, std::vector<int64_t> shape, std::vector<int64_t> strides) {
    AtenTensorHandle handle;
    void* const start = static_cast<uint16_t*>(const_cast<void*>(data)) + offset;
    TORCH_ERROR_CODE_CHECK(aoti_torch_create_tensor_from_blob(start, shape.size(), shape.data(), strides.data(), 0,
                                                              dtype, aoti_torch_device_type_cuda(), device, &handle));
    return Tensor(handle);
  };
  const Tensor rows = view(problem.x.data, 0, {problem.m, k}, {problem.x.stride, 1});
  for (int strip = 0; strip < problem.strips; strip += strips) {
    launch_expand(problem, weight_type, strip, std::min(strips, problem.strips - strip), scratch.data_ptr(), device,
                  stream);
    const int first = strip * kStripChannels, n = std::min(strips * kStripChannels, problem.n - first);
    const Tensor weight = view(scratch.data_ptr(), 0, {k, n}, {1, width});
    const Tensor y = view(problem.y, first, {problem.m, n}, {problem.n, 1});
    if (problem.bias == nullptr) {
      TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_mm_out(y.get(), rows.get(), weight.get()));
      continue;
    }
    // Only into contiguous memory does torch add a bias before it rounds.
    const Tensor bias = view(problem.bias, first, {n}, {1}),
                 part = parts == 1 ? y : allocate(x, {problem.m, n}, x.scalar_type());
    TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_addmm_out(part.get(), bias.get(), rows.get(), weight.get(), 1.0, 1.0));
    if (parts > 1) TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(y.get(), part.get(), /*non_blocking=*/0));
  }
}

}  // namespace qlinear
