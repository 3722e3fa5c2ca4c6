// The torch ops: the only file that sees torch, and only its stable ABI. Schemas are in qlinear/kernels/ops.py.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <climits>
#include <cstdlib>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "common/device.h"
#include "common/experts.h"
#include "common/gather.h"
#include "common/plan.h"
#include "common/quantize.h"

namespace qlinear {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using torch::stable::accelerator::DeviceGuard;
using MaybeTensor = std::optional<Tensor>;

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
    require(*cursor == '\0' && block_rows > 0 && block_rows <= INT_MAX && group_size >= kMinGroupColumns &&
                group_size <= INT_MAX && (group_size & (group_size - 1)) == 0 && is_float(scale_type),
            "malformed layout");
  }

  // Only Hopper has a kernel for e4m3 activations. Elsewhere they stay 16-bit, and the layer has said so.
  ActivationRule rule_on(const DeviceTraits& traits) const {
    return rule.type != DType::kE4m3 || traits.hopper ? rule : ActivationRule{};
  }
};

DType float_type(ScalarType type) {
  switch (type) {
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float: return DType::kFloat32;
    default: throw std::runtime_error("qlinear: expected bfloat16, float16 or float32");
  }
}

cudaStream_t current_stream(int device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  return static_cast<cudaStream_t>(stream);
}

// The stable ABI reduces torch's exception to a bare failure. Batch-size searches look for these first words.
Tensor allocate(const Tensor& like, const std::vector<int64_t>& shape, ScalarType type) {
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
std::pair<const uint8_t*, unsigned> checked_rows(const Tensor& tensor, const char* name, int64_t rows,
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

Problem sized_problem(int64_t m, int64_t n, int64_t k, const MaybeTensor& bias, int device) {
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

TiledWeight sized_weight(const Layout& layout) {
  TiledWeight weight{};
  weight.scale_type = layout.scale_type;
  weight.zero_type = layout.zero_type;
  weight.block_bytes = kStripChannels * kStepColumns / (layout.weight_type == DType::kInt4 ? 2 : 1);
  weight.groups_per_step = ceil_div<int>(kStepColumns, layout.group_size);
  weight.span_shift = __builtin_ctz(ceil_div<int>(layout.group_size, kStepColumns));
  weight.zeros_offset = kStripChannels * size_of(layout.scale_type);
  weight.group_bytes = weight.zeros_offset + kStripChannels * size_of(layout.zero_type);
  return weight;
}

TiledWeight tiled_weight(const Problem& problem, const Layout& layout, const Tensor& codes, const Tensor& groups,
                         const MaybeTensor& exponents, int device) {
  TiledWeight weight = sized_weight(layout);
  const int64_t strips = problem.strips, spans = ceil_div(problem.steps, 1 << weight.span_shift);
  std::tie(weight.codes, weight.step_bytes) =
      checked_rows(codes, "codes", problem.steps, strips * weight.block_bytes, device);
  std::tie(weight.groups, weight.span_bytes) =
      checked_rows(groups, "groups", spans, strips * weight.block_group_bytes(), device);
  weight.exponents = checked_data<int8_t>(exponents, "channels", problem.strips * kStripChannels, device);
  return weight;
}

// An 8-bit matrix and its fp32 scales, both contiguous. A scale spans one step, or else all of K.
Operand plain_operand(const Tensor& values, const Tensor& scales, DType type, int rows, int columns, int64_t block_rows,
                      bool per_step, int device) {
  require(block_rows > 0 && columns % 16 == 0, "malformed operand");
  Operand operand{checked_data<void>(values, "codes", int64_t(rows) * columns, device), type, rows, columns, columns};
  const int per_block = per_step ? ceil_div(columns, kStepColumns) : 1;
  const int64_t bytes = ceil_div<int64_t>(rows, block_rows) * per_block * sizeof(float);
  operand.scales = {checked_data<float>(scales, "scales", bytes, device, sizeof(float)),
                    int(std::min<int64_t>(block_rows, INT_MAX)), per_block, per_block > 1};
  return operand;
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

// TMA is much slower on rows that straddle 32-byte sectors, so where it reads a large x many times, a copy pays.
int wanted_alignment(const Problem& problem) {
  return problem.rule.type == DType::kNone && problem.m > 64 && problem.n >= 2048 ? 32 : 16;
}

// x as the kernels can read it: in place if possible, or else as a copy that replaces the tensor.
Operand readable_input(Tensor& x, const MaybeTensor& columns, const Problem& problem, int device, cudaStream_t stream) {
  const int m = problem.m, k = x.sizes().back();
  const std::optional<int64_t> found = row_stride(x);
  if (!found) x = torch::stable::contiguous(x);
  const Operand input{x.const_data_ptr(), float_type(x.scalar_type()), m, k, found.value_or(k)};
  const bool aligned = (reinterpret_cast<uintptr_t>(input.data) | 2 * input.stride) % wanted_alignment(problem) == 0;
  if (!columns && aligned && k % 8 == 0 && input.stride >= k) return input;

  const int width = columns ? round_up<int>(columns->numel(), 8) : round_up(k, kStepColumns);
  const int32_t* order = columns ? checked_data<int32_t>(columns, "columns", int64_t(width) * 4, device) : nullptr;
  Tensor staged = allocate(x, {m, width}, x.scalar_type());
  auto* const out = static_cast<uint16_t*>(staged.mutable_data_ptr());
  launch_gather({static_cast<const uint16_t*>(input.data), input.stride, k, order, out, width, m}, device, stream);
  x = staged;
  return {out, input.type, m, width, width};
}

// Gives the problem a layer's weight, and its way of quantizing x.
void attach_weight(Problem& problem, const Layout& layout, const Tensor& codes, const Tensor& groups,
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
void multiply(Problem problem, const Choice& choice, const Tensor& x, int device, cudaStream_t stream) {
  const Form form = choice.entry.form;
  require(problem.rule.type != DType::kNone || form == Form::kWide,
          "this kernel needs a scheme with 8-bit activations");
  MaybeTensor scratch;
  if (problem.rule.type != DType::kNone && form != Form::kRaw) {
    scratch = allocate(x, {quantize_scratch_bytes(problem.x, problem.rule, form)}, ScalarType::Byte);
    quantize_activations(problem, form, static_cast<uint8_t*>(scratch->mutable_data_ptr()), device, stream);
  }
  choice.run(problem, device, stream);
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
    problem.rule.range = checked_data<float>(input_range, "input_range", 2 * sizeof(float), device);

  std::vector<int64_t> shape(x.sizes().begin(), x.sizes().end());
  shape.back() = layout.n;
  Tensor y = allocate(x, shape, x.scalar_type());
  if (problem.m == 0) return y;
  problem.y = y.mutable_data_ptr();

  const cudaStream_t stream = current_stream(device);
  const Choice choice = look_up(plan, {layout.weight_type, layout.tiled, x_type}, problem.m, device_traits(device));
  problem.x = readable_input(x, columns, problem, device, stream);
  multiply(problem, choice, x, device, stream);
  return y;
}

// One of the two multiplications of a block of experts, with memory for its tiles.
struct Projection {
  const Layout layout;
  const Choice choice;
  Problem problem;
  Floats bias;
  MaybeTensor tiles;

  Projection(const Tensor& x, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
             const MaybeTensor& biases, const std::string& layout_text, const std::string& plan, int pairs, int experts)
      : layout(layout_text),
        choice(look_up(plan, {layout.weight_type, layout.tiled, float_type(x.scalar_type())}, pairs,
                       device_traits(x.get_device_index()))) {
    const int tokens = choice.tile_tokens, strips = choice.tile_strips;
    require(tokens > 0 && strips > 0 && layout.n % (experts * kStripChannels) == 0 && !layout.rule.asymmetric &&
                layout.rule.scope != Scope::kStatic,
            "malformed experts");
    const int token_tiles = (pairs + std::min(pairs, experts) * (tokens - 1)) / tokens;  // under the worst routing
    problem = sized_problem(token_tiles * tokens, layout.n, layout.k, biases, x.get_device_index());
    attach_weight(problem, layout, codes, groups, channels, x.get_device_index());
    bias = {std::exchange(problem.bias, nullptr), std::exchange(problem.bias_type, DType::kNone)};
    problem.n /= experts, problem.strips /= experts;

    const int64_t most = int64_t(token_tiles) * ceil_div(problem.strips, strips);
    require(most <= INT_MAX / kMaxSplits, "too many tokens for one call of the experts");
    tiles = allocate(x, {most + 1, sizeof(Tile)}, ScalarType::Byte);
    Tile* const list = static_cast<Tile*>(tiles->mutable_data_ptr());
    problem.routed = {list, &list[most].strip, strips, tokens};
  }

  // Has fill(rows) write the input, and returns the products.
  template <typename Fill>
  Tensor run(const Tensor& like, cudaStream_t stream, Fill fill) {
    const int width = problem.steps * kStepColumns;
    const Tensor x = allocate(like, {problem.m, width}, like.scalar_type());
    // One scale for all rows would count those that no pair has.
    if (problem.rule.scope == Scope::kTensor) check_cuda(cudaMemsetAsync(x.data_ptr(), 0, 2 * x.numel(), stream));
    fill(Rows{x.data_ptr(), int(layout.k), width});
    Tensor y = allocate(like, {problem.m, problem.n}, like.scalar_type());
    problem.x = {x.data_ptr(), float_type(x.scalar_type()), problem.m, width, width};
    problem.y = y.data_ptr();
    multiply(problem, choice, x, like.get_device_index(), stream);
    return y;
  }
};

Tensor experts(const Tensor& x, const Tensor& index, const Tensor& weights, const Tensor& up_codes,
               const Tensor& up_groups, const MaybeTensor& up_channels, const MaybeTensor& up_bias,
               const std::string& up_layout, const std::string& up_plan, const Tensor& down_codes,
               const Tensor& down_groups, const MaybeTensor& down_channels, const MaybeTensor& down_bias,
               const std::string& down_layout, const std::string& down_plan, int64_t count, int64_t activation,
               int64_t order, double limit, double alpha, double offset, bool weighs_inputs) {
  require(x.is_cuda() && x.dim() == 2 && index.dim() == 2 && index.size(0) == x.size(0) && index.size(1) > 0,
          "the input must be a CUDA tensor of shape [tokens, K], and the index [tokens, top_k]");
  const bool is_wide = index.scalar_type() == ScalarType::Long;
  const DType type = float_type(x.scalar_type()), weights_type = float_type(weights.scalar_type());
  require(size_of(type) == 2 && (is_wide || index.scalar_type() == ScalarType::Int), "wrong types for the experts");
  require(count > 0 && count <= kMaxExperts && index.numel() <= kMostFeatures, "too many experts or tokens");
  const int device = x.get_device_index(), pairs = index.numel(), tokens = x.size(0);
  const DeviceGuard guard(device);
  Tensor y = allocate(x, {tokens, x.size(1)}, x.scalar_type());
  if (tokens == 0) return y;

  Projection up(x, up_codes, up_groups, up_channels, up_bias, up_layout, up_plan, pairs, count);
  Projection down(x, down_codes, down_groups, down_channels, down_bias, down_layout, down_plan, pairs, count);
  const int hidden = up.layout.k, joined = down.layout.k * (GateOrder(order) == GateOrder::kUngated ? 1 : 2);
  require(up.choice.tile_tokens == down.choice.tile_tokens && joined <= up.problem.n && hidden <= down.problem.n,
          "the experts' projections do not fit each other");
  const void* const input = checked_data<void>(x, "the input", int64_t(tokens) * hidden * 2, device, 2);
  const Tensor rows = allocate(x, {pairs}, ScalarType::Int);
  const Routing routing{
      checked_data<void>(index, "the index", pairs * (is_wide ? 8 : 4), device, 4),
      is_wide,
      {checked_data<void>(weights, "the weights", pairs * size_of(weights_type), device, 2), weights_type},
      tokens,
      pairs / tokens,
      int(count),
      static_cast<int*>(rows.data_ptr())};
  const Gate gate{Activation(activation), GateOrder(order), float(limit), float(alpha), float(offset), weighs_inputs};
  const ExpertSteps steps{routing, gate, type, device, current_stream(device)};

  steps.route(up.problem, down.problem);
  Tensor products =
      up.run(x, steps.stream, [&](Rows out) { steps.spread({const_cast<void*>(input), hidden, hidden}, out); });
  products = down.run(x, steps.stream,
                      [&](Rows out) { steps.activate({products.data_ptr(), joined, up.problem.n}, up.bias, out); });
  steps.combine({products.data_ptr(), hidden, down.problem.n}, down.bias, {y.data_ptr(), hidden, hidden});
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

// [SMs, shared bytes, Hopper code, clusters of 1, ..., clusters of 8]
std::vector<int64_t> describe_gpu(int64_t device) {
  const DeviceGuard guard(device);
  const DeviceTraits& traits = device_traits(device);
  std::vector<int64_t> description{traits.sm_count, traits.shared_bytes, traits.hopper};
  description.insert(description.end(), traits.clusters.begin(), traits.clusters.end());
  return description;
}

// [stages, shared bytes] that `linear` would launch with, on a GPU as describe_gpu gives it. It needs no GPU.
std::vector<int64_t> rehearse(const std::string& layout_text, int64_t m, const std::string& plan,
                              const std::vector<int64_t>& gpu) {
  require(gpu.size() >= 3, "malformed description of a GPU");
  const DeviceTraits traits{int(gpu[0]), int(gpu[1]), gpu[2] != 0};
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
  library.impl("experts", TORCH_BOX(&experts));
  library.impl("planned_scaled_mm", TORCH_BOX(&scaled_mm));
}

STABLE_TORCH_LIBRARY_IMPL(qlinear, CompositeExplicitAutograd, library) {
  library.impl("describe_gpu", TORCH_BOX(&describe_gpu));
  library.impl("rehearse", TORCH_BOX(&rehearse));
}

}  // namespace qlinear
