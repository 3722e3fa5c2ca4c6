// The weighted sum of each token's rows, after the last multiplication.
#include <climits>

#include "common/launch.cuh"
#include "experts/pieces.cuh"

namespace qlinear {
namespace {

constexpr int kThreads = 256;

struct Job {
  Routing routing;
  Source products;
  Floats weights;
  void* out;
  int tokens, top_k;
  Divisor warps_per_token;
};

// A lane has kLoads rows in flight.
template <typename T, int kLoads>
__global__ void __launch_bounds__(kThreads, 3) combine_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  const Source& in = job.products;
  int token, part;
  job.warps_per_token(token, part, blockIdx.x * (kThreads / 32) + threadIdx.x / 32);
  const int column = (part * 32 + threadIdx.x % 32) * kPieceColumns;
  const int end = token < job.tokens && column < in.columns ? (token + 1) * job.top_k : 0;
  if (end == 0) return await_previous_kernel();

  const auto weight_of = [&](int pair) { return job.weights.data != nullptr ? read(job.weights, pair) : 1.0f; };
  Piece<T> total;
  for (int first = token * job.top_k; first < end; first += kLoads) {
    int rows[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) rows[i] = first + i < end ? early_row_of(job.routing, first + i) : -1;
    await_previous_kernel();
    uint4 bits[kLoads];
    float weights[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {  // rows are whole strips, so no piece crosses the end of one
      const T* const own = static_cast<const T*>(in.data) + int64_t(rows[i]) * in.stride + column;
      bits[i] = rows[i] < 0 ? uint4{} : __ldcs(reinterpret_cast<const uint4*>(own));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) weights[i] = rows[i] < 0 ? 0.0f : weight_of(first + i);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) total.add(Piece<T>(bits[i]), weights[i]);
  }
#pragma unroll 1
  for (int pair = token * job.top_k; pair < end && in.bias.data != nullptr; ++pair) {
    if (const int expert = expert_of(job.routing, pair); expert >= 0)
      total.add(Piece<T>::load(in.bias, int64_t(expert) * in.stride, {column, in.columns}), weight_of(pair));
  }

  T* const out = static_cast<T*>(job.out) + int64_t(token) * in.columns + column;
  if (in.columns % kPieceColumns == 0) {
    *reinterpret_cast<uint4*>(out) = total.rounded();
  } else {
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      if (column + i < in.columns) out[i] = T(total.values[i]);
    }
  }
}

template <typename T>
void launch_job(const Job& job, Grid grid, int device, cudaStream_t stream) {
  if (job.top_k <= 2) launch_kernel<combine_kernel<T, 2>>(grid, device, stream, job);
  else launch_kernel<combine_kernel<T, 8>>(grid, device, stream, job);
}

}  // namespace

void ExpertSteps::combine(Source products, Floats weights, int top_k, void* out) const {
  const Job job{
      routing, products, weights, out, routing.pairs / top_k, top_k, ceil_div(products.columns, 32 * kPieceColumns)};
  const int64_t warps = int64_t(job.tokens) * job.warps_per_token;
  require(warps <= INT_MAX - kThreads, "too many tokens for one call of the experts");
  Grid grid{ceil_div<int>(warps, kThreads / 32), kThreads};
  grid.leaves_shared_memory = grid.ctas <= 4 * device_traits(device).sm_count;
  (type == DType::kBFloat16 ? launch_job<bf16> : launch_job<fp16>)(job, grid, device, stream);
}

}  // namespace qlinear
