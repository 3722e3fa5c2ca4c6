#include <algorithm>

#include "common/activations.cuh"
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/quantize.h"

namespace qlinear {
namespace {

// A small CTA fits beside two of a GEMM, so the next GEMM can already fetch its weights.
constexpr int kThreads = 256;
constexpr int kMaxSurveyors = 4 * kThreads;
constexpr int kRowAlignment = 16;  // columns, for TMA

struct Job {
  Operand x;
  ActivationRule rule;
  Form form;
  int padded_columns;
  int ctas_per_row;
  uint8_t* codes;
  float* scales;      // [rows], or [steps][rows] for Scope::kGroup
  float* offsets;     // [rows]: zero point times scale. May be null.
  uint32_t* extents;  // Scope::kTensor: what each CTA of the survey found
  int rows_at_once;
  int quantizers;  // CTAs; any after them prefetch
  WeightHead head;
};

// Loads pieces of eight columns, kStride pieces apart. Those beyond the row are zero.
template <int kStride, int kPieces>
__device__ void load_pieces(uint4 (&pieces)[kPieces], const Operand& x, int64_t row, int column) {
  const auto* source = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(x.data) + row * x.stride + column);
  asm("" : "+l"(source));  // or the compiler computes the address again for every piece
  __builtin_assume(__isGlobal(source));
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces[i] = i * kStride * 8 < x.columns - column ? source[i * kStride] : uint4{};
}

template <typename T>
__device__ Extent<T> share_in_cta(Extent<T> extent) {
  __shared__ uint32_t of_warps[kThreads / 32];
  extent.template share<32>();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = as_bits(extent.both);
  __syncthreads();
  extent.both = as_pair<T>(of_warps[threadIdx.x % (kThreads / 32)]);
  extent.template share<32>();
  __syncthreads();
  return extent;
}

template <typename T, int kLoads>
__device__ Extent<T> row_extent(const Operand& x, int64_t row) {
  Extent<T> extent;
#pragma unroll 1
  for (int column = threadIdx.x * 8; column < x.columns; column += kLoads * kThreads * 8) {
    uint4 pieces[kLoads];
    load_pieces<kThreads>(pieces, x, row, column);
    extent.include(pieces);
  }
  return share_in_cta(extent);
}

// The first pass of Scope::kTensor. Rows that hold NaN or infinity are left out, so that they spoil no other.
template <typename T>
__global__ void __launch_bounds__(kThreads) survey_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  await_previous_kernel();
  Extent<T> total;
  for (int64_t row = blockIdx.x; row < job.x.rows; row += gridDim.x) {
    const Extent<T> extent = row_extent<T, 4>(job.x, row);
    if (extent.finite()) total.both = __hmax2(total.both, extent.both);
  }
  if (threadIdx.x == 0) job.extents[blockIdx.x] = as_bits(total.both);
}

template <typename T>
__device__ Extent<T> surveyed_extent(const Job& job) {
  await_previous_kernel();
  Extent<T> whole;
#pragma unroll 1
  for (int i = threadIdx.x; i < job.rows_at_once; i += kThreads)
    whole.both = __hmax2(whole.both, as_pair<T>(job.extents[i]));
  return share_in_cta(whole);
}

template <typename T, int kPieces>
__device__ void store_codes(const Job& job, int64_t index, const Quantizer<T>& quantizer,
                            const uint4 (&pieces)[kPieces]) {
  if (job.form == Form::kWide) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) reinterpret_cast<uint4*>(job.codes + 2 * index)[i] = quantizer.wide(pieces[i]);
    return;
  }
  const auto eight_bytes = [&](const uint4& piece) {
    const uint4 pairs = quantizer.codes(piece);
    return uint2{__byte_perm(pairs.x, pairs.y, 0x5410), __byte_perm(pairs.z, pairs.w, 0x5410)};
  };
  const uint2 near = eight_bytes(pieces[0]);
  uint2 far;
  if constexpr (kPieces == 2) {
    far = eight_bytes(pieces[1]);
  } else {  // two neighbours hold 16 columns between them
    const unsigned pair = 3u << (threadIdx.x & 30);
    far = {__shfl_xor_sync(pair, near.x, 1), __shfl_xor_sync(pair, near.y, 1)};
    if (threadIdx.x % 2) return;
  }
  // The int4 layout gives lane t the columns 2t, 2t + 8, 2t + 1 and 2t + 9, where wgmma expects 4t to 4t + 3.
  const uint4 shuffled = {__byte_perm(near.x, far.x, 0x5140), __byte_perm(near.x, far.x, 0x7362),
                          __byte_perm(near.y, far.y, 0x5140), __byte_perm(near.y, far.y, 0x7362)};
  *reinterpret_cast<uint4*>(job.codes + index) =
      job.form == Form::kShuffled ? shuffled : uint4{near.x, near.y, far.x, far.y};
}

// With few rows, the time is one thread's chain of loads and instructions. So a thread then converts half as
// much, and surveys twice as much at once.
template <bool kFewRows>
struct Pace {
  static constexpr int kPieces = kFewRows ? 1 : 2;
  static constexpr int kLoads = kFewRows ? 8 : 4;
  static constexpr int kResidents = kFewRows ? 4 : 6;
  static constexpr int kSpan = kThreads * kPieces * 8;  // columns that a CTA converts at a time
};

template <typename T, typename P, bool kPerGroup>
__global__ void __launch_bounds__(kThreads, P::kResidents) quantize_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  if (blockIdx.x >= job.quantizers) return job.head.prefetch(blockIdx.x - job.quantizers);
  const bool per_tensor = !kPerGroup && job.rule.scope == Scope::kTensor;
  const Extent<T> whole = per_tensor ? surveyed_extent<T>(job) : Extent<T>();
  const int first = blockIdx.x % job.ctas_per_row * P::kSpan;
  for (int row = blockIdx.x / job.ctas_per_row; row < job.x.rows; row += job.rows_at_once) {
    await_previous_kernel();  // in here, so that the compiler leaves the divisions ahead of it
    Extent<T> extent;
    if (!kPerGroup) {
      extent = row_extent<T, P::kLoads>(job.x, row);  // which leaves the row in L1 for the loop below
      if (per_tensor && extent.finite()) extent = whole;
    }
    for (int start = first; start < job.padded_columns; start += job.ctas_per_row * P::kSpan) {
      const int column = start + threadIdx.x * P::kPieces * 8;
      uint4 pieces[P::kPieces];
      load_pieces<1>(pieces, job.x, row, column);
      if (kPerGroup) {
        extent = {};
        extent.include(pieces);
        extent.template share<kStepColumns / (P::kPieces * 8)>();
      }
      if (column >= job.padded_columns) continue;
      const Quantizer<T> quantizer(job.rule, extent);
      store_codes(job, int64_t(row) * job.padded_columns + column, quantizer, pieces);
      if (kPerGroup ? column % kStepColumns == 0 : column == 0) {
        job.scales[int64_t(column / kStepColumns) * job.x.rows + row] = quantizer.scale;
        if (job.offsets != nullptr) job.offsets[row] = quantizer.zero * quantizer.scale;
      }
    }
  }
}

template <typename T, typename P>
void launch_paced(Job job, int device, cudaStream_t stream) {
  const int sms = device_traits(device).sm_count;
  job.rows_at_once = std::min({job.x.rows, sms * P::kResidents, kMaxSurveyors});
  Grid grid{job.rows_at_once, kThreads};
  grid.leaves_shared_memory = job.x.rows <= sms;
  if (job.rule.scope == Scope::kTensor) launch_kernel<survey_kernel<T>>(grid, device, stream, job);
  // With few rows, several CTAs share one, though each then reads all of it to find its extent.
  job.ctas_per_row = std::clamp(sms / job.rows_at_once, 1, ceil_div(job.padded_columns, P::kSpan));
  job.quantizers = grid.ctas * job.ctas_per_row;
  grid.ctas = job.quantizers + job.head.ctas;
  if (job.rule.scope == Scope::kGroup) launch_kernel<quantize_kernel<T, P, true>>(grid, device, stream, job);
  else launch_kernel<quantize_kernel<T, P, false>>(grid, device, stream, job);
}

template <typename T>
void launch_job(const Job& job, int device, cudaStream_t stream) {
  const bool few_rows = job.x.rows <= device_traits(device).sm_count / 8;
  (few_rows ? launch_paced<T, Pace<true>> : launch_paced<T, Pace<false>>)(job, device, stream);
}

// Scratch memory is [codes | scales | offsets | extents].
struct ScratchLayout {
  int padded_columns;
  int64_t scales, offsets, extents, end;

  ScratchLayout(const Operand& x, const ActivationRule& rule, Form form)
      : padded_columns(round_up(x.columns, kRowAlignment)) {
    const int64_t column_bytes = x.rows * int64_t(sizeof(float));
    scales = int64_t(x.rows) * padded_columns * (form == Form::kWide ? 2 : 1);
    offsets = scales + column_bytes * (rule.scope == Scope::kGroup ? ceil_div(x.columns, kStepColumns) : 1) +
              kMaxTileTokens * sizeof(float);  // an epilogue reads a whole tile's scales
    extents = offsets + column_bytes;
    end = extents + kMaxSurveyors * sizeof(uint32_t);
  }
};

}  // namespace

int64_t quantize_scratch_bytes(const Operand& x, const ActivationRule& rule, Form form) {
  return ScratchLayout(x, rule, form).end;
}

void quantize_activations(Problem& problem, Form form, uint8_t* scratch, int device, cudaStream_t stream) {
  Operand& x = problem.x;
  const ActivationRule& rule = problem.rule;
  const ScratchLayout layout(x, rule, form);
  Job job{x, rule, form, layout.padded_columns};
  // The GEMM can start only when this kernel has, and memory would idle until then.
  const DeviceTraits& traits = device_traits(device);
  if (traits.hopper && x.rows <= traits.sm_count) job.head = WeightHead(problem);
  job.codes = scratch;
  job.scales = reinterpret_cast<float*>(scratch + layout.scales);
  job.offsets = rule.asymmetric && form != Form::kWide ? reinterpret_cast<float*>(scratch + layout.offsets) : nullptr;
  job.extents = reinterpret_cast<uint32_t*>(scratch + layout.extents);
  (x.type == DType::kBFloat16 ? launch_job<bf16> : launch_job<fp16>)(job, device, stream);

  const Scales scales{job.scales, 1, 1, rule.scope == Scope::kGroup ? x.rows : 0};
  x = {job.codes, form == Form::kWide ? x.type : rule.type, x.rows, job.padded_columns, job.padded_columns, scales};
  problem.token_offsets = job.offsets;
}

}  // namespace qlinear
