// The ops of a block of experts. Schemas are in qlinear/kernels/experts.py.
#include "experts/direct.h"
#include "experts/steps.h"
#include "ops/problems.h"

namespace qlinear {
namespace {

Floats checked_weights(const Tensor& weights, int pairs, int device) {
  const DType type = float_type(weights.scalar_type());
  return {checked_data<void>(weights, "the weights", pairs * size_of(type), device, size_of(type)), type};
}

// What both ops begin with.
struct Call {
  const Tensor& x;
  const int device;
  const DeviceGuard guard;
  ExpertSteps steps;
  MaybeTensor rows;

  Call(const Tensor& x, const Tensor& index, int64_t count) : x(x), device(x.get_device_index()), guard(device) {
    require(x.dim() == 2 && index.dim() == 2 && index.size(0) == x.size(0) && index.size(1) > 0,
            "the input must be [tokens, K], and the index [tokens, top_k]");
    const bool is_wide = index.scalar_type() == ScalarType::Long;
    const DType type = float_type(x.scalar_type());
    require(size_of(type) == 2 && (is_wide || index.scalar_type() == ScalarType::Int), "wrong types for the experts");
    require(count > 0 && count <= kMaxExperts && index.numel() <= kMostFeatures, "too many experts or tokens");
    const int pairs = index.numel(), index_bytes = is_wide ? 8 : 4;
    steps = {{checked_data<void>(index, "the index", pairs * index_bytes, device, index_bytes), is_wide, pairs,
              int(index.size(1)), int(count), /*alignment=*/2},
             type,
             device,
             current_stream(device)};
  }

  void allocate_rows() {
    rows = allocate(x, {steps.routing.pairs}, ScalarType::Int);
    steps.routing.rows = static_cast<int*>(rows->data_ptr());
  }

  Source tokens(int64_t k) const {
    return {checked_data<void>(x, "the input", x.size(0) * k * 2, device, 2), int(k), int(k)};
  }
};

// One multiplication of all the experts, with memory for its tiles.
class Projection {
 public:
  const Layout layout;

  Projection(Call& call, const Tensor& codes, const Tensor& groups, const MaybeTensor& channels,
             const MaybeTensor& columns, const MaybeTensor& input_range, const MaybeTensor& bias,
             const std::string& layout_text, const std::string& plan)
      : layout(layout_text),
        call_(call),
        choice_(look_up(plan, {layout.weight_type, layout.tiled, call.steps.type}, call.steps.routing.pairs,
                        device_traits(call.device))) {
    Routing& routing = call.steps.routing;
    const int tokens = choice_.tile_tokens, strips = choice_.tile_strips, experts = routing.experts;
    require(choice_.granule > 0 && tokens % choice_.granule == 0 && strips > 0 &&
                (choice_.alignment & (choice_.alignment - 1)) == 0 &&
                (tokens < 128 || choice_.alignment % kRoutedBoxTokens == 0) &&
                layout.n % (experts * kStripChannels) == 0 && choice_.entry.form != Form::kRaw &&
                choice_.entry.form != Form::kUnordered,
            "malformed experts");
    routing.alignment = std::max(routing.alignment, choice_.alignment);

    const int64_t width = columns ? columns->numel() / experts : layout.k;
    problem_ = sized_problem(0, layout.n, width, bias, call.device);
    attach_weight(problem_, layout, codes, groups, channels, call.device);
    bias_ = {std::exchange(problem_.bias, nullptr), std::exchange(problem_.bias_type, DType::kNone)};
    problem_.n /= experts, problem_.strips /= experts;
    if (columns) order_ = checked_data<int>(columns, "columns", experts * width * sizeof(int), call.device);
    order_stride_ = width;
    if (problem_.rule.scope == Scope::kStatic)
      problem_.rule.range = checked_data<float>(input_range, "input_range", experts * sizeof(float2), call.device);
  }

  int height() const { return problem_.n; }

  // Allocates its list of tiles.
  Table table(bool follows_another) {
    const Routing& routing = call_.steps.routing;
    const int tokens = choice_.tile_tokens, strips = choice_.tile_strips, token_tiles = padded_pairs(tokens) / tokens;
    const int64_t most = int64_t(token_tiles) * ceil_div(problem_.strips, strips);
    require(most <= INT_MAX / kMaxSplits, "too many tokens for one call of the experts");
    tiles_ = allocate(call_.x, {most + 1, sizeof(Tile)}, ScalarType::Byte);
    Tile* const list = static_cast<Tile*>(tiles_->mutable_data_ptr());
    const bool reads_once = routing.pairs < routing.experts * tokens;
    problem_.routed = {list,        &list[most].strip, strips,    tokens, choice_.granule,
                       token_tiles, follows_another,   reads_once};
    if (layout.tiled) {
      const TiledWeight& weight = problem_.tiled;
      return {problem_.routed,
              problem_.strips,
              {weight.codes, problem_.steps, weight.step_bytes, int64_t(problem_.strips) * weight.block_bytes}};
    }
    return {problem_.routed,
            problem_.strips,
            {static_cast<const uint8_t*>(problem_.plain.data), 1, 0, problem_.n * problem_.plain.stride}};
  }

  // Null for what a direct launch cannot do: plain weights, a column order, or a scale that its row alone does not
  // give.
  std::optional<DirectJob> direct_job(const void* x, int rows, int columns) const {
    if (!layout.tiled || order_ != nullptr || !has_row_scales() ||
        (reinterpret_cast<uintptr_t>(x) | 2 * columns) % 16 != 0)
      return std::nullopt;
    DirectJob job{problem_, call_.steps.routing, {}, bias_};
    job.problem.x = {x, call_.steps.type, rows, columns, columns}, job.problem.m = 1;
    return job;
  }

  // Has fill(target) write the input. Returns the first `columns` products of each row, which live as long as this.
  template <typename Fill>
  Source run(int columns, Fill fill) {
    Problem problem = problem_;
    const Tensor& like = call_.x;
    const cudaStream_t stream = call_.steps.stream;
    // The last tile reads all its rows.
    const int m = problem.m = round_up(padded_pairs(call_.steps.routing.alignment) + choice_.tile_tokens, 2);
    const int width = problem.steps * kStepColumns;
    // A scale for each step needs no view of the whole row, so there the step that writes x quantizes it too.
    ActivationRule& rule = problem.rule;
    const bool by_groups = rule.scope == Scope::kGroup;
    // [x | its scales, or its rows' owners | their extents]
    const int64_t x_bytes = int64_t(m) * width * (by_groups ? 1 : 2), experts = call_.steps.routing.experts;
    const int64_t bytes = x_bytes + 4 * (int64_t(m) * (by_groups ? problem.steps : 1) + experts);
    const Tensor x = allocate(like, {bytes}, ScalarType::Byte);
    float* const scales = reinterpret_cast<float*>(static_cast<uint8_t*>(x.data_ptr()) + x_bytes);
    int* const owners = has_row_scales() ? nullptr : reinterpret_cast<int*>(scales);
    rule.owners = owners, rule.owner_extents = reinterpret_cast<uint32_t*>(scales + m), rule.last_owner = experts - 1;
    // A scale that spans rows would count those that no pair has.
    if (rule.scope == Scope::kTensor) check_cuda(cudaMemsetAsync(x.data_ptr(), 0, bytes, stream));
    fill(
        Target{x.data_ptr(), m, problem.steps, order_, order_stride_, rule.type, by_groups ? scales : nullptr, owners});

    products_ = allocate(like, {m, problem.n}, like.scalar_type());
    problem.y = products_->data_ptr();
    problem.x = {x.data_ptr(), call_.steps.type, m, width, width};
    if (by_groups) {
      require(choice_.entry.form == Form::kBytes, "this kernel cannot take activation scales that change along K");
      problem.x.type = problem.rule.type, problem.x.scales = {scales, 1, 1, m};
      choice_.run(problem, call_.device, stream);
    } else {
      multiply(problem, choice_, like, call_.device, stream);
    }
    return {problem.y, columns, problem.n, bias_};
  }

  void free_products() { products_.reset(); }

 private:
  // Whether a row alone gives its activation scales, if it has any.
  bool has_row_scales() const { return problem_.rule.scope != Scope::kStatic && problem_.rule.scope != Scope::kTensor; }

  // Under the worst routing, if each expert's pairs are padded to a multiple of `unit`.
  int padded_pairs(int unit) const {
    const Routing& routing = call_.steps.routing;
    return routing.pairs + std::min(routing.pairs, routing.experts) * (unit - 1);
  }

  const Call& call_;
  const Choice choice_;
  Problem problem_;
  Floats bias_;
  const int* order_ = nullptr;
  int order_stride_;
  MaybeTensor tiles_, products_;
};

// [tokens, top_k, N]: each pair's product with its expert's weight.
Tensor routed_linear(const Tensor& x, const Tensor& index, const Tensor& codes, const Tensor& groups,
                     const MaybeTensor& channels, const MaybeTensor& columns, const MaybeTensor& input_range,
                     const MaybeTensor& bias, const std::string& layout, const std::string& plan, int64_t count) {
  Call call(x, index, count);
  if (x.size(0) == 0) return allocate(x, {0, index.size(1), Layout(layout).n / count}, x.scalar_type());
  Projection only(call, codes, groups, channels, columns, input_range, bias, layout, plan);
  call.allocate_rows();
  const Table table = only.table(/*follows_another=*/false);
  const Source products =
      only.run(only.height(), [&](Target out) { call.steps.spread(call.tokens(only.layout.k), {}, out, table, {}); });
  Tensor y = allocate(x, {x.size(0), index.size(1), only.height()}, x.scalar_type());
  call.steps.combine(products, {}, /*top_k=*/1, y.data_ptr());
  return y;
}

// Returns false, with nothing launched, where the two launches of direct.h cannot do it.
bool run_directly(const Call& call, const Projection& up, const Projection& down, const Gate& gate, Floats weights,
                  bool weighs_inputs, const Tensor& y) {
  const Routing& routing = call.steps.routing;
  const int hidden = up.layout.k, width = gate.up_column != 0 ? gate.up_column : up.height();
  const Tensor inner = allocate(call.x, {routing.pairs, width}, call.x.scalar_type());
  auto first = up.direct_job(call.tokens(hidden).data, call.x.size(0), hidden);
  auto second = down.direct_job(inner.data_ptr(), routing.pairs, width);
  if (!first || !second || routing.top_k > kMaxDirectWarps) return false;
  first->is_first = true, first->gate = gate, first->problem.y = inner.data_ptr(), first->y_columns = width;
  second->problem.y = y.data_ptr(), second->y_columns = hidden;
  (weighs_inputs ? first : second)->weights = weights;
  const auto launch = [&](const DirectJob& job, bool rehearses) {
    return launch_direct(job, rehearses, call.device, call.steps.stream);
  };
  return launch(*second, /*rehearses=*/true) && launch(*first, false) && launch(*second, false);
}

Tensor experts(const Tensor& x, const Tensor& index, const Tensor& weights, const Tensor& up_codes,
               const Tensor& up_groups, const MaybeTensor& up_channels, const MaybeTensor& up_columns,
               const MaybeTensor& up_range, const MaybeTensor& up_bias, const std::string& up_layout,
               const std::string& up_plan, const Tensor& down_codes, const Tensor& down_groups,
               const MaybeTensor& down_channels, const MaybeTensor& down_columns, const MaybeTensor& down_range,
               const MaybeTensor& down_bias, const std::string& down_layout, const std::string& down_plan,
               int64_t count, int64_t activation, double limit, double alpha, double offset, bool is_gated,
               bool weighs_inputs, int64_t most_direct_pairs) {
  Call call(x, index, count);
  Tensor y = allocate(x, {x.size(0), x.size(1)}, x.scalar_type());
  if (x.size(0) == 0) return y;
  const ExpertSteps& steps = call.steps;
  const Floats factors = checked_weights(weights, steps.routing.pairs, call.device);
  Projection up(call, up_codes, up_groups, up_channels, up_columns, up_range, up_bias, up_layout, up_plan);
  Projection down(call, down_codes, down_groups, down_channels, down_columns, down_range, down_bias, down_layout,
                  down_plan);
  const int hidden = up.layout.k, inner = down.layout.k, up_column = is_gated ? up.height() / 2 : 0;
  require(up_column + inner <= up.height() && hidden <= down.height(), "the experts' projections do not fit");
  const Gate gate{Activation(activation), float(limit), float(alpha), float(offset), up_column};

  if (steps.routing.pairs <= most_direct_pairs && run_directly(call, up, down, gate, factors, weighs_inputs, y))
    return y;

  call.allocate_rows();
  const Table first = up.table(/*follows_another=*/false), second = down.table(/*follows_another=*/true);
  const Source joined = up.run(inner, [&](Target out) {
    steps.spread(call.tokens(hidden), weighs_inputs ? factors : Floats{}, out, first, second);
  });
  const Source products = down.run(hidden, [&](Target out) {
    steps.activate(joined, gate, out);
    up.free_products();
  });
  steps.combine(products, weighs_inputs ? Floats{} : factors, steps.routing.top_k, y.data_ptr());
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(qlinear, CUDA, library) {
  library.impl("routed_linear", TORCH_BOX(&routed_linear));
  library.impl("experts", TORCH_BOX(&experts));
}

}  // namespace qlinear
