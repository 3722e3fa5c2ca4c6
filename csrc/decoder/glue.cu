// The steps that treat each row by itself: the norm, the gate and the rotation.
#include <climits>

#include "common/launch.cuh"
#include "decoder/rows.cuh"
#include "experts/gate.cuh"

namespace qlinear {
namespace {

constexpr int kThreads = 256;
constexpr int kPrefetchingRows = 64;  // prefetches are not merged, and thousands for one line would queue

// A row has a whole CTA, or if it is short, one warp. Without the second bound, ptxas spills on sm_120.
template <typename T, int kTeam, int kPieces>
__global__ void __launch_bounds__(kThreads, kHopperCode ? 0 : 1) norm_kernel(const __grid_constant__ NormJob job) {
  release_next_kernel();
  const int row = blockIdx.x * (kThreads / kTeam) + threadIdx.x / kTeam, member = threadIdx.x % kTeam;
  const RowIndex index = RowIndex::of(job.grid, row);
  const int count = row < job.grid.rows ? job.grid.columns / kPieceColumns : 0;
  const auto for_each_piece = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (member + i * kTeam < count) visit(i, member + i * kTeam);
    }
  };
  if (job.weight.data != nullptr && row < kPrefetchingRows) {
    const auto* const weight = static_cast<const uint8_t*>(job.weight.data);
    for_each_piece([&](int, int piece) { prefetch_line(weight + piece * kPieceColumns * size_of(job.weight.type)); });
  }
  await_previous_kernel();

  uint4 sums[kPieces], residuals[kPieces];
  for_each_piece([&](int i, int piece) { sums[i] = index.pieces(job.x)[piece]; });
  if (job.residual.data != nullptr) {
    for_each_piece([&](int i, int piece) { residuals[i] = index.pieces(job.residual)[piece]; });
    for_each_piece([&](int i, int piece) {
      Piece<T> sum(sums[i]);
      sum.add(Piece<T>(residuals[i]));
      index.pieces(job.sum)[piece] = sums[i] = sum.rounded();
    });
  }
  float squares = 0;
  for_each_piece([&](int i, int) {
    for (const float value : Piece<T>(sums[i]).values) squares = fmaf(value, value, squares);
  });
  squares = warp_sum(squares);
  if constexpr (kTeam > 32) {
    __shared__ float of_warps[kTeam / 32];
    if (member % 32 == 0) of_warps[member / 32] = squares;
    __syncthreads();
    squares = 0;
    for (const float part : of_warps) squares += part;
  }

  const float factor = rsqrtf(__fdividef(squares, job.grid.columns) + job.epsilon);
  for_each_piece([&](int i, int piece) {
    Piece<T> y(sums[i]), weight;
    if (job.weight.data != nullptr) weight = Piece<T>::load(job.weight, 0, {piece * kPieceColumns, job.grid.columns});
#pragma unroll
    for (int j = 0; j < kPieceColumns; ++j) y.values[j] = y.values[j] * factor * (weight.values[j] + job.offset);
    index.pieces(job.y)[piece] = y.rounded();
  });
}

template <typename T>
__device__ uint4 piece_of(const GateJob& job, RowIndex index, int piece) {
  Piece<T> gates(index.pieces(job.gates)[piece]);
  apply_gate(job.gate, gates.values, Piece<T>(index.pieces(job.ups)[piece]).values);
  return gates.rounded();
}

template <typename T>
__device__ uint4 piece_of(const RotateJob& job, RowIndex index, int piece) {
  return PieceRotation<T>(job.rotation, index, piece)(index.pieces(job.x) + piece);
}

template <typename T, typename Job>
__global__ void __launch_bounds__(kThreads) piecewise_kernel(const __grid_constant__ Job job, Divisor pieces) {
  release_next_kernel();
  int row, piece;
  pieces(row, piece, blockIdx.x * kThreads + threadIdx.x);
  const RowIndex index = RowIndex::of(job.grid, row);
  await_previous_kernel();
  if (row < job.grid.rows) index.pieces(job.y)[piece] = piece_of<T>(job, index, piece);
}

Grid grid_of(int64_t threads, int device) {
  require(threads <= INT_MAX - kThreads, "too many tokens for one call");
  Grid grid{ceil_div<int>(threads, kThreads), kThreads};
  grid.leaves_shared_memory = grid.ctas <= 4 * device_traits(device).sm_count;
  return grid;
}

template <int kTeam, int kPieces>
void launch_norm(const DecoderSteps& steps, const NormJob& job) {
  const Grid grid = grid_of(int64_t(job.grid.rows) * kTeam, steps.device);
  if (steps.type == DType::kBFloat16)
    launch_kernel<norm_kernel<bf16, kTeam, kPieces>>(grid, steps.device, steps.stream, job);
  else launch_kernel<norm_kernel<fp16, kTeam, kPieces>>(grid, steps.device, steps.stream, job);
}

template <typename Job>
void launch_piecewise(const DecoderSteps& steps, const Job& job) {
  const int pieces = job.grid.columns / kPieceColumns;
  const Grid grid = grid_of(int64_t(job.grid.rows) * pieces, steps.device);
  if (steps.type == DType::kBFloat16)
    launch_kernel<piecewise_kernel<bf16, Job>>(grid, steps.device, steps.stream, job, Divisor(pieces));
  else launch_kernel<piecewise_kernel<fp16, Job>>(grid, steps.device, steps.stream, job, Divisor(pieces));
}

}  // namespace

void DecoderSteps::norm(const NormJob& job) const {
  const int pieces = job.grid.columns / kPieceColumns;
  require(job.grid.columns <= kMaxNormColumns, "a row is too long for the norm");
  if (pieces <= 32) launch_norm<32, 1>(*this, job);
  else if (pieces <= 2 * kThreads) launch_norm<kThreads, 2>(*this, job);
  else if (pieces <= 4 * kThreads) launch_norm<kThreads, 4>(*this, job);
  else launch_norm<kThreads, kMaxNormColumns / kPieceColumns / kThreads>(*this, job);
}

void DecoderSteps::gate(const GateJob& job) const { launch_piecewise(*this, job); }
void DecoderSteps::rotate(const RotateJob& job) const { launch_piecewise(*this, job); }

}  // namespace qlinear
