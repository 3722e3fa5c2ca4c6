// The ops of a single layer. Schemas are in qlinear/kernels/ops.py.
#include "common/gather.h"
#include "ops/expanded.h"
#include "ops/problems.h"

namespace qlinear {
namespace {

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

// TMA is much slower on rows that straddle 32-byte sectors, so where it reads a large x many times, a copy pays.
int wanted_alignment(const Problem& problem) {
  return problem.rule.type == DType::kNone && problem.m > 64 && problem.n >= 2048 ? 32 : 16;
}

// x as the kernels can read it: in place if possible, or else as a copy that replaces the tensor.
Operand readable_input(Tensor& x, ColumnOrder order, const Problem& problem, int device, cudaStream_t stream) {
  const int m = problem.m, k = x.sizes().back();
  const std::optional<int64_t> found = row_stride(x);
  if (!found) x = torch::stable::contiguous(x);
  const Operand input{x.const_data_ptr(), float_type(x.scalar_type()), m, k, found.value_or(k)};
  const bool aligned = (reinterpret_cast<uintptr_t>(input.data) | 2 * input.stride) % wanted_alignment(problem) == 0;
  if (order.sources == nullptr && aligned && k % 8 == 0 && input.stride >= k && input.stride <= UINT_MAX) return input;

  if (order.sources == nullptr) order.columns = round_up(k, kStepColumns);
  Tensor staged = allocate(x, {m, order.columns}, x.scalar_type());
  launch_gather(input, order, staged.mutable_data_ptr(), device, stream);
  x = staged;
  return {x.const_data_ptr(), input.type, m, order.columns, order.columns};
}

Tensor linear(Tensor x, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
              const MaybeTensor& columns, const MaybeTensor& input_range, const MaybeTensor& bias,
              const std::string& layout_text, const std::string& plan) {
  const Layout layout(layout_text);
  require(x.is_cuda() && x.dim() > 0 && layout.k > 0 && x.sizes().back() == layout.k,
          "the input must be a CUDA tensor of shape [..., K]");
  const DType x_type = float_type(x.scalar_type());
  require(size_of(x_type) == 2, "the input must be bfloat16 or float16");
  const int device = x.get_device_index();
  const DeviceGuard guard(device);

  Problem problem = sized_problem(x.numel() / layout.k, layout.n, columns ? columns->numel() : layout.k, bias, device);
  require(layout.tiled || !columns, "a plain weight has no column order");
  attach_weight(problem, layout, codes, groups, channels, device);
  if (problem.rule.scope == Scope::kStatic)
    problem.rule.range = checked_data<float>(input_range, "input_range", 2 * sizeof(float), device, sizeof(float2));

  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = layout.n;
  Tensor y = allocate(x, shape, x.scalar_type());
  if (problem.m == 0) return y;
  problem.y = y.mutable_data_ptr();

  const cudaStream_t stream = current_stream(device);
  const Choice choice = look_up(plan, {layout.weight_type, layout.tiled, x_type}, problem.m, device_traits(device));
  ColumnOrder order{nullptr, columns ? round_up<int>(columns->numel(), 8) : 0};
  if (columns) order.sources = checked_data<int32_t>(columns, "columns", int64_t(order.columns) * 4, device);
  const Form form = choice.entry.form;
  problem.x.type = x_type;
  const bool is_expanded = expands(plan, problem);
  if ((form == Form::kUnordered && !is_expanded) || quantizer_gathers(problem, form, device_traits(device)))
    std::swap(order, problem.order);
  problem.x = readable_input(x, order, problem, device, stream);
  if (is_expanded) multiply_expanded(problem, layout.weight_type, x, device, stream);
  else multiply(problem, choice, x, device, stream);
  return y;
}

Tensor scaled_mm(const Tensor& a, const Tensor& b, const Tensor& scale_a, const Tensor& scale_b,
                 const MaybeTensor& bias, const std::vector<int64_t>& blocks, ScalarType out_type,
                 const std::string& plan) {
  require(a.is_cuda() && a.dim() == 2 && b.dim() == 2 && blocks.size() == 4, "a and b must be CUDA matrices");
  const int device = a.get_device_index();
  const DeviceGuard guard(device);
  Problem problem = sized_problem(a.size(0), b.size(0), a.size(1), bias, device);
  Tensor y = allocate(a, {problem.m, problem.n}, out_type);
  if (problem.m == 0) return y;
  problem.y = y.mutable_data_ptr();
  problem.x =
      plain_operand(a, scale_a, DType::kE4m3, problem.m, a.size(1), blocks[0], blocks[1] == kStepColumns, device);
  problem.plain =
      plain_operand(b, scale_b, DType::kE4m3, problem.n, a.size(1), blocks[2], blocks[3] == kStepColumns, device);
  const Choice choice =
      look_up(plan, {DType::kE4m3, /*tiled=*/false, float_type(out_type)}, problem.m, device_traits(device));
  require(choice.entry.form == Form::kBytes, "this kernel cannot take quantized activations");
  choice.run(problem, device, current_stream(device));
  return y;
}

// [SMs, shared bytes, Hopper code, FP8 code, clusters of 1, ..., clusters of 8]
std::vector<int64_t> describe_gpu(int64_t device) {
  const DeviceGuard guard(device);
  const DeviceTraits& traits = device_traits(device);
  std::vector<int64_t> description{traits.sm_count, traits.shared_bytes, traits.hopper, traits.fp8};
  description.insert(description.end(), traits.clusters.begin(), traits.clusters.end());
  return description;
}

// [stages, shared bytes] that `linear` would launch with, on a GPU as describe_gpu gives it. It needs no GPU.
std::vector<int64_t> rehearse(const std::string& layout_text, int64_t m, const std::string& plan,
                              const std::vector<int64_t>& gpu) {
  require(gpu.size() >= 4, "malformed description of a GPU");
  const DeviceTraits traits{int(gpu[0]), int(gpu[1]), gpu[2] != 0, gpu[3] != 0};
  const Layout layout(layout_text);
  Problem problem = sized_problem(m, layout.n, layout.k, std::nullopt, /*device=*/-1);
  if (layout.tiled) problem.tiled = sized_weight(layout);
  else problem.plain.scales = {nullptr, int(layout.block_rows), 0, layout.group_size < layout.k};
  problem.rule = layout.rule_on(traits);

  Choice choice = look_up(plan, {layout.weight_type, layout.tiled, DType::kBFloat16}, m, traits);
  problem.x.type = choice.entry.form == Form::kShuffled ? problem.rule.type : DType::kBFloat16;
  Rehearsal rehearsal{};
  choice.launch.rehearsal = &rehearsal;
  choice.entry.run(problem, choice.launch);
  return {rehearsal.stages, rehearsal.shared_bytes};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CUDA, library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("planned_scaled_mm", TORCH_BOX(&scaled_mm));
}

STABLE_TORCH_LIBRARY_IMPL(qlinear, CompositeExplicitAutograd, library) {
  library.impl("describe_gpu", TORCH_BOX(&describe_gpu));
  library.impl("rehearse", TORCH_BOX(&rehearse));
}

}  // namespace qlinear
