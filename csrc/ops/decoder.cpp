// The ops between a decoder's linear layers. Schemas are in qlinear/kernels/decoder.py.
#include <cmath>

#include "decoder/steps.h"
#include "ops/tensors.h"

namespace qlinear {
namespace {

using Sizes = std::array<int64_t, 4>;

Sizes sizes_of(const Tensor& tensor) {
  require(tensor.dim() >= 1 && tensor.dim() <= 4, "a step takes tensors of one to four dimensions");
  Sizes sizes{1, 1, 1, 1};
  const auto own = tensor.sizes();
  std::copy(own.begin(), own.end(), sizes.end() - own.size());
  return sizes;
}

// Checks the tensors of one call against the first, and keeps any copies alive.
class Call {
 public:
  explicit Call(const Tensor& first)
      : type_(first.scalar_type()), device_(first.get_device_index()), guard_(first.get_device_index()) {
    require(size_of(float_type(type_)) == 2, "a step takes bfloat16 or float16");
  }

  DecoderSteps steps() const { return {float_type(type_), device_, current_stream(device_)}; }

  bool has_copied() const { return !copies_.empty(); }

  // `tensor`, broadcast to `sizes`, and in whatever alignment.
  Rows elements(const Tensor& tensor, const Sizes& sizes) const {
    const Sizes own = sizes_of(tensor);
    require(tensor.is_cuda() && tensor.get_device_index() == device_, "a step's tensors must be on one GPU");
    require(own[3] == sizes[3], "a step's tensors must have rows of one length");
    Rows rows{const_cast<void*>(tensor.const_data_ptr())};
    for (int dim = 0; dim < 3; ++dim) {
      require(own[dim] == 1 || own[dim] == sizes[dim], "a step's tensors must broadcast");
      if (own[dim] != 1) rows.strides[dim] = tensor.strides()[dim + tensor.dim() - 4];
    }
    return rows;
  }

  Rows input(const MaybeTensor& tensor, const Sizes& sizes) {
    if (!tensor) return {};
    require(tensor->scalar_type() == type_ && sizes[3] % 8 == 0, "a step's rows must be whole pieces of one type");
    if (const Rows rows = elements(*tensor, sizes); is_aligned(*tensor, rows)) return rows;
    Tensor copy = allocate(*tensor, {tensor->sizes().begin(), tensor->sizes().end()}, type_);
    return elements(copies_.emplace_back(torch::stable::copy_(copy, *tensor)), sizes);
  }

  Rows output(const MaybeTensor& tensor, const Sizes& sizes) const {
    if (!tensor) return {};
    const Rows rows = elements(*tensor, sizes);
    require(tensor->scalar_type() == type_ && sizes_of(*tensor) == sizes && is_aligned(*tensor, rows),
            "a step's output must match its input, in contiguous and aligned rows");
    return rows;
  }

  Floats floats(const MaybeTensor& tensor, const char* name, int64_t count) const {
    if (!tensor) return {};
    const DType type = float_type(tensor->scalar_type());
    return {checked_data<void>(tensor, name, count * size_of(type), device_, size_of(type)), type};
  }

  // The same for every head, so that `sizes` may be the queries' or the keys'.
  Rotation rotation(const MaybeTensor& cos, const MaybeTensor& sin, Sizes sizes) {
    if (!cos && !sin) return {};
    require(cos && sin && sizes_of(*cos)[3] <= sizes[3] && sizes_of(*cos)[3] % 16 == 0,
            "a rotation takes a multiple of 16 of a row's columns");
    sizes[3] = sizes_of(*cos)[3];
    return {input(cos, sizes), input(sin, sizes), int(sizes[3])};
  }

 private:
  static bool is_aligned(const Tensor& tensor, const Rows& rows) {
    const int64_t strides = rows.strides[0] | rows.strides[1] | rows.strides[2];
    return tensor.strides().back() == 1 && (reinterpret_cast<uintptr_t>(rows.data) | 2 * strides) % 16 == 0;
  }

  ScalarType type_;
  int device_;
  DeviceGuard guard_;
  std::vector<Tensor> copies_;
};

RowGrid row_grid(const Sizes& sizes) {
  const int64_t rows = sizes[0] * sizes[1] * sizes[2];
  require(rows > 0 && rows <= INT_MAX && sizes[3] > 0 && sizes[3] <= INT_MAX,
          "a step's tensors are empty or too large");
  return {Divisor(sizes[1]), Divisor(sizes[2]), int(rows), int(sizes[3])};
}

void norm(const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight, double offset, double epsilon,
          const MaybeTensor& sum, const Tensor& y) {
  Call call(x);
  const Sizes sizes = sizes_of(y);
  require(bool(residual) == bool(sum), "a residual needs a place for the sum");
  call.steps().norm({row_grid(sizes), call.input(x, sizes), call.input(residual, sizes), call.output(sum, sizes),
                     call.output(y, sizes), call.floats(weight, "weight", sizes[3]), float(offset), float(epsilon)});
}

void gate(const Tensor& gates, const Tensor& ups, int64_t activation, const Tensor& y) {
  Call call(gates);
  const Sizes sizes = sizes_of(y);
  call.steps().gate({row_grid(sizes), call.input(gates, sizes), call.input(ups, sizes), call.output(y, sizes),
                     Gate{Activation(activation), INFINITY, /*alpha=*/1, /*offset=*/0, /*up_column=*/1}});
}

void rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& y) {
  Call call(x);
  const Sizes sizes = sizes_of(y);
  call.steps().rotate({row_grid(sizes), call.input(x, sizes), call.output(y, sizes), call.rotation(cos, sin, sizes)});
}

void attend(const Tensor& queries, const Tensor& keys, const Tensor& values, const Tensor& mask, double scale,
            double cap, const MaybeTensor& sinks, const MaybeTensor& new_keys, const MaybeTensor& new_values,
            const MaybeTensor& slot, const MaybeTensor& cos, const MaybeTensor& sin, bool is_early, const Tensor& y) {
  Call call(queries);
  const DecoderSteps steps = call.steps();
  const auto [batch, heads, tokens, key_columns] = sizes_of(queries);
  const int64_t shared_heads = sizes_of(keys)[1], slots = sizes_of(keys)[2], value_columns = sizes_of(values)[3];
  require(tokens == 1 && batch > 0 && slots > 0 && shared_heads > 0 && heads >= shared_heads &&
              heads % shared_heads == 0 && batch * heads <= 1 << 24 && slots <= 1 << 30,
          "attention takes one token of each sequence, and whole groups of heads");
  require(bool(new_keys) == bool(slot) && bool(new_values) == bool(slot), "new keys and values go with a slot");
  require(mask.scalar_type() == queries.scalar_type(), "the mask must be of the queries' type");
  require(slots == 1 || mask.strides().back() == 1, "the mask's slots must be contiguous");
  require(!slot || slot->scalar_type() == ScalarType::Long, "the slot must be an int64");

  AttendJob job{};
  job.queries = call.input(queries, {batch, heads, 1, key_columns});
  job.y = call.output(y, {batch, heads, 1, value_columns});
  const auto cached = [&](const Tensor& tensor, int64_t columns) {
    const Sizes sizes{batch, shared_heads, slots, columns};
    return slot ? call.output(tensor, sizes) : call.input(tensor, sizes);
  };
  job.keys = cached(keys, key_columns), job.values = cached(values, value_columns);
  job.new_keys = call.input(new_keys, {batch, shared_heads, 1, key_columns});
  job.new_values = call.input(new_values, {batch, shared_heads, 1, value_columns});
  if (slot) job.slot = checked_data<int64_t>(slot, "slot", sizeof(int64_t), steps.device, sizeof(int64_t));
  job.rotation = call.rotation(cos, sin, {batch, 1, 1, key_columns});
  job.mask = call.elements(mask, {batch, heads, 1, slots});
  job.sinks = call.floats(sinks, "sinks", heads);
  job.scale = scale, job.cap = cap;
  job.batch = batch, job.heads = heads, job.shared_heads = shared_heads, job.slots = slots;
  job.key_columns = key_columns, job.value_columns = value_columns;
  job.is_early = is_early && !call.has_copied();
  steps.divide(job);
  MaybeTensor partials;
  if (job.splits > 1) {
    partials = allocate(queries, {batch, heads, job.splits, job.partial_floats()}, ScalarType::Float);
    job.partials = static_cast<float*>(partials->mutable_data_ptr());
  }
  steps.attend(job);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CUDA, library) {
  library.impl("norm", TORCH_BOX(&norm));
  library.impl("gate", TORCH_BOX(&gate));
  library.impl("rotate", TORCH_BOX(&rotate));
  library.impl("attend", TORCH_BOX(&attend));
}

}  // namespace qlinear
