// The gate, between the two multiplications.
#include <climits>

#include "common/launch.cuh"
#include "experts/gate.cuh"
#include "experts/pieces.cuh"

namespace qlinear {
namespace {

constexpr int kThreads = 256;

struct Job {
  Routing routing;
  Source products;
  Gate gate;
  Target out;
};

template <typename T>
__device__ uint4 gated(const Gate& gate, Piece<T> piece, const Piece<T>& up) {
  apply_gate(gate, piece.values, up.values);
  return piece.rounded();
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) activate_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  int pair, step;
  job.out.steps(pair, step, blockIdx.x * (kThreads / kTeamLanes) + threadIdx.x / kTeamLanes);
  const int row = pair < job.routing.pairs ? early_row_of(job.routing, pair) : -1;
  await_previous_kernel();
  if (row < 0) return;

  const Source& in = job.products;
  const bool needs_expert = in.bias.data != nullptr || job.out.order != nullptr || job.out.owners != nullptr;
  const int expert = needs_expert ? expert_of(job.routing, pair) : 0;
  TeamWriter<T> writer(job.out, step);
  // The common case has a path of its own, on which all four loads are in flight at once.
  if (!needs_expert && (step + 1) * kStepColumns <= in.columns) {
    const T* const own = static_cast<const T*>(in.data) + int64_t(row) * in.stride;
    const auto load = [&](int column) { return *reinterpret_cast<const uint4*>(own + column); };
    const uint4 gates[] = {load(writer.column(0)), load(writer.column(1))};
    const uint4 ups[] = {load(job.gate.up_column + writer.column(0)), load(job.gate.up_column + writer.column(1))};
    const auto piece = [&](int i) { return gated(job.gate, Piece<T>(gates[i]), Piece<T>(ups[i])); };
    writer.hold(piece(0), piece(1));
  } else {
    const auto load = [&](int i, int half) {
      const Columns columns = writer.columns(i, in.columns, expert);
      Piece<T> piece = Piece<T>::load({in.data, kDTypeOf<T>}, int64_t(row) * in.stride + half, columns);
      if (in.bias.data != nullptr) piece.add(Piece<T>::load(in.bias, int64_t(expert) * in.stride + half, columns));
      return piece;
    };
    const auto piece = [&](int i) { return gated(job.gate, load(i, 0), load(i, job.gate.up_column)); };
    writer.hold(piece(0), piece(1));
  }
  writer.store(row, expert);
}

}  // namespace

void ExpertSteps::activate(Source products, Gate gate, Target out) const {
  const int64_t teams = int64_t(routing.pairs) * out.steps;
  require(teams <= INT_MAX - kThreads, "too many tokens for one call of the experts");
  const Job job{routing, products, gate, out};
  Grid grid{ceil_div<int>(teams, kThreads / kTeamLanes), kThreads};
  grid.leaves_shared_memory = grid.ctas <= 4 * device_traits(device).sm_count;
  if (type == DType::kBFloat16) launch_kernel<activate_kernel<bf16>>(grid, device, stream, job);
  else launch_kernel<activate_kernel<fp16>>(grid, device, stream, job);
}

}  // namespace qlinear
