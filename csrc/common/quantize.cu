#include <algorithm>

#include "common/activations.cuh"
#include "common/launch.cuh"
#include "common/quantize.h"

namespace qlinear {
namespace {

// A small CTA fits beside two of a GEMM, so the next GEMM can already fetch its weights.
constexpr int kThreads = 256;
constexpr int kWidth = 16;  // columns per thread
constexpr int kSpan = kThreads * kWidth;
constexpr int kMaxSurveyors = 4 * kThreads;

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
  int surveyors;
};

template <typename T>
__device__ uint4 load_eight(const Operand& x, int64_t row, int column) {
  if (column >= x.columns) return {};
  return *reinterpret_cast<const uint4*>(static_cast<const T*>(x.data) + row * x.stride + column);
}

template <typename T>
__device__ Extent<T> share_in_cta(Extent<T> extent) {
  __shared__ uint32_t of_warps[kThreads / 32];
  extent.template share<32>();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = as_bits(extent.both);
  __syncthreads();
  extent.both = as_pair<T>(of_warps[threadIdx.x % (kThreads / 32)]);
  extent.template share<kThreads / 32>();
  __syncthreads();
  return extent;
}

template <typename T>
__device__ Extent<T> row_extent(const Operand& x, int64_t row) {
  Extent<T> extent;
  for (int start = threadIdx.x * 8; start < x.columns; start += 4 * kThreads * 8) {
    uint4 values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = load_eight<T>(x, row, start + i * kThreads * 8);
#pragma unroll
    for (int i = 0; i < 4; ++i) extent.include(values[i]);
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
    const Extent<T> extent = row_extent<T>(job.x, row);
    if (extent.finite()) total.both = __hmax2(total.both, extent.both);
  }
  if (threadIdx.x == 0) job.extents[blockIdx.x] = as_bits(total.both);
}

template <typename T>
__device__ void store_codes(const Job& job, int64_t index, const Quantizer<T>& quantizer, uint4 low, uint4 high) {
  if (job.form == Form::kWide) {
    reinterpret_cast<uint4*>(job.codes + 2 * index)[0] = quantizer.wide(low);
    reinterpret_cast<uint4*>(job.codes + 2 * index)[1] = quantizer.wide(high);
    return;
  }
  const uint4 near = quantizer.codes(low), far = quantizer.codes(high);
  const uint32_t codes[] = {near.x, near.y, near.z, near.w, far.x, far.y, far.z, far.w};
  uint32_t words[4];
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    // The int4 layout gives lane t the columns 2t, 2t + 8, 2t + 1 and 2t + 9, where wgmma expects 4t to 4t + 3.
    words[t] = job.form == Form::kShuffled ? __byte_perm(codes[t], codes[t + 4], 0x5140)
                                           : __byte_perm(codes[2 * t], codes[2 * t + 1], 0x5410);
  }
  *reinterpret_cast<uint4*>(job.codes + index) = {words[0], words[1], words[2], words[3]};
}

template <typename T, bool kPerGroup>
__global__ void __launch_bounds__(kThreads, 6) quantize_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  await_previous_kernel();
  Extent<T> whole;
  if (!kPerGroup && job.rule.scope == Scope::kTensor) {
    for (int i = threadIdx.x; i < job.surveyors; i += kThreads)
      whole.both = __hmax2(whole.both, as_pair<T>(job.extents[i]));
    whole = share_in_cta(whole);
  }

  const int first = blockIdx.x % job.ctas_per_row * kSpan;
  for (int64_t row = blockIdx.x / job.ctas_per_row; row < job.x.rows; row += gridDim.x / job.ctas_per_row) {
    Extent<T> extent;
    if (!kPerGroup) {
      extent = row_extent<T>(job.x, row);  // which leaves the row in L1 for the loop below
      if (job.rule.scope == Scope::kTensor && extent.finite()) extent = whole;
    }
    for (int start = first; start < job.padded_columns; start += job.ctas_per_row * kSpan) {
      const int column = start + threadIdx.x * kWidth;
      const uint4 low = load_eight<T>(job.x, row, column), high = load_eight<T>(job.x, row, column + 8);
      if (kPerGroup) {
        extent = {};
        extent.include(low);
        extent.include(high);
        extent.template share<kStepColumns / kWidth>();
      }
      if (column >= job.padded_columns) continue;
      const Quantizer<T> quantizer(job.rule, extent);
      store_codes(job, row * job.padded_columns + column, quantizer, low, high);
      if (kPerGroup ? column % kStepColumns == 0 : column == 0) {
        job.scales[int64_t(column / kStepColumns) * job.x.rows + row] = quantizer.scale;
        if (job.offsets != nullptr) job.offsets[row] = quantizer.zero * quantizer.scale;
      }
    }
  }
}

template <typename T>
void launch_job(Job job, int device, cudaStream_t stream) {
  const int most_ctas = std::min(device_traits(device).sm_count * 6, kMaxSurveyors);
  const int rows = std::min(job.x.rows, most_ctas);
  job.surveyors = rows;
  if (job.rule.scope == Scope::kTensor) launch_kernel<survey_kernel<T>>({rows, kThreads}, device, stream, job);
  // With few rows, several CTAs share one, though each then reads all of it to find its extent.
  job.ctas_per_row = std::clamp(device_traits(device).sm_count / rows, 1, ceil_div(job.padded_columns, kSpan));
  const Grid grid{rows * job.ctas_per_row, kThreads};
  if (job.rule.scope == Scope::kGroup) launch_kernel<quantize_kernel<T, true>>(grid, device, stream, job);
  else launch_kernel<quantize_kernel<T, false>>(grid, device, stream, job);
}

// Scratch memory is [codes | scales | offsets | extents].
struct ScratchLayout {
  int padded_columns;
  int64_t scales, offsets, extents, end;

  ScratchLayout(const Operand& x, const ActivationRule& rule, Form form) : padded_columns(round_up(x.columns, kWidth)) {
    const int64_t column_bytes = x.rows * int64_t(sizeof(float));
    scales = int64_t(x.rows) * padded_columns * (form == Form::kWide ? 2 : 1);
    offsets = scales + column_bytes * (rule.scope == Scope::kGroup ? ceil_div(x.columns, kStepColumns) : 1);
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
