#include <algorithm>

#include "common/activations.cuh"
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/quantize.h"
#include "common/sources.cuh"

namespace qlinear {
namespace {

constexpr int kMaxThreads = 1024;
static_assert(kMostStagedColumns <= kMaxThreads * 4 * Sources::kCount, "one CTA must hold a staged row");
constexpr int kSurveyThreads = 256, kMaxSurveyors = 512;

struct Job {
  Operand x;
  ActivationRule rule;
  Form form;
  int padded_columns;
  Divisor ctas_per_row;
  uint8_t* codes;
  float* scales;      // [rows], or [steps][rows] for Scope::kGroup
  float* offsets;     // [rows]: zero point times scale. May be null.
  uint32_t* extents;  // Scope::kTensor: what each CTA of the survey found
  int surveyors;
  int quantizers;  // CTAs; any after them prefetch
  WeightHead head;
  ColumnOrder order;
};

// Eight columns, or zeros beyond the row.
__device__ inline uint4 load_piece(const uint16_t* at, int columns_left) {
  return columns_left > 0 ? *reinterpret_cast<const uint4*>(at) : uint4{};
}

// `of_warps` is shared memory, which must not be used again before the CTA has synchronized.
template <typename T>
__device__ Extent<T> share_in_cta(Extent<T> extent, uint32_t (&of_warps)[32]) {
  const int lane = threadIdx.x % 32;
  extent.template share<32>();
  if (lane == 0) of_warps[threadIdx.x / 32] = as_bits(extent.both);
  __syncthreads();
  extent.both = as_pair<T>(lane < blockDim.x / 32 ? of_warps[lane] : 0);
  extent.template share<32>();
  return extent;
}

// A thread's share of a whole row's extent, with kLoads in flight.
template <typename T, int kLoads>
__device__ Extent<T> survey_row(const uint16_t* row, int columns) {
  const int stride = blockDim.x * 8;
  Extent<T> extent;
#pragma unroll 1
  for (int column = threadIdx.x * 8; column < columns; column += kLoads * stride) {
    uint4 pieces[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) pieces[i] = load_piece(row + column + i * stride, columns - column - i * stride);
    extent.include(pieces);
  }
  return extent;
}

// The first pass of Scope::kTensor. Rows that hold NaN or infinity are left out, so that they spoil no other.
template <typename T>
__global__ void __launch_bounds__(kSurveyThreads) survey_kernel(const __grid_constant__ Job job) {
  __shared__ uint32_t of_warps[32];
  release_next_kernel();
  await_previous_kernel();
  Extent<T> total;
  for (int64_t row = blockIdx.x; row < job.x.rows; row += gridDim.x) {
    const uint16_t* const x = static_cast<const uint16_t*>(job.x.data) + row * job.x.stride;
    const Extent<T> extent = share_in_cta(survey_row<T, 4>(x, job.x.columns), of_warps);
    if (extent.finite()) total.both = __hmax2(total.both, extent.both);
    if (job.rule.owners != nullptr && extent.finite() && threadIdx.x == 0) {  // whose scales are symmetric
      const Pair<T> reach = __habs2(__hmax2(broadcast(extent.both, 0), broadcast(extent.both, 1)));
      atomicMax(job.rule.owner_extents + job.rule.owner_of(row), as_bits(reach));
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) job.extents[blockIdx.x] = as_bits(total.both);
}

template <typename T>
__device__ Extent<T> surveyed_extent(const Job& job, int row) {
  __shared__ uint32_t of_warps[32];
  if (job.rule.owners != nullptr) return {as_pair<T>(job.rule.owner_extents[job.rule.owner_of(row)])};
  Extent<T> whole;
#pragma unroll 1
  for (int i = threadIdx.x; i < job.surveyors; i += blockDim.x)
    whole.both = __hmax2(whole.both, as_pair<T>(job.extents[i]));
  return share_in_cta(whole, of_warps);
}

// A thread holds one piece of eight columns, or two pairs of adjacent pieces. Neighbouring threads' pairs are adjacent
// too, so that stores fill whole sectors, and all of a thread's pieces lie in one step.
template <int kPieces>
struct Holding {
  static_assert(kPieces == 1 || kPieces == 4);
  static constexpr int kLanesPerStep = kStepColumns / (8 * kPieces);

  __device__ static int first_column(unsigned thread) {
    return kPieces == 1 ? thread * 8 : thread / 4 * kStepColumns + thread % 4 * 16;
  }
  __device__ static constexpr int offset(int piece) { return piece % 2 * 8 + piece / 2 * 64; }
};

// The whole warp must call this.
template <typename T, int kPieces, typename Encoder>
__device__ void store_codes(const Job& job, int row, int column, const Encoder& encoder,
                            const uint4 (&pieces)[kPieces]) {
  using Held = Holding<kPieces>;
  const bool is_wide = job.form == Form::kWide;
  uint8_t* const out = job.codes + ((int64_t(row) * job.padded_columns + column) << is_wide);
  const bool has_room = column < job.padded_columns;  // which is whole steps
#pragma unroll
  for (int i = 0; i < kPieces; i += 2) {
    if (is_wide) {
#pragma unroll
      for (int j = i; j < min(i + 2, kPieces); ++j) {
        if (has_room) *reinterpret_cast<uint4*>(out + 2 * Held::offset(j)) = encoder.template wide<T>(pieces[j]);
      }
      continue;
    }
    const uint2 near = encoder.bytes(pieces[i]);
    uint2 far;
    if constexpr (kPieces > 1) far = encoder.bytes(pieces[i + 1]);
    else far = {__shfl_xor_sync(~0u, near.x, 1), __shfl_xor_sync(~0u, near.y, 1)};  // the even lane stores both
    // The int4 layout gives lane t the columns 2t, 2t + 8, 2t + 1 and 2t + 9, where wgmma expects 4t to 4t + 3.
    const uint4 shuffled = {__byte_perm(near.x, far.x, 0x5140), __byte_perm(near.x, far.x, 0x7362),
                            __byte_perm(near.y, far.y, 0x5140), __byte_perm(near.y, far.y, 0x7362)};
    if (has_room && (kPieces > 1 || threadIdx.x % 2 == 0)) {
      *reinterpret_cast<uint4*>(out + Held::offset(i)) =
          job.form == Form::kShuffled ? shuffled : uint4{near.x, near.y, far.x, far.y};
    }
  }
}

// On Hopper, four CTAs should fit in the registers that a GEMM leaves, unless their shared memory would not.
template <bool kStages>
constexpr int kMostRegisters = kHopperCode && !kStages ? 32 : 64;

// A CTA holds its part of one row in registers, so x is read once wherever one CTA covers a row.
// To gather four pieces for each thread, it must cover the row, which it stages in shared memory.
template <typename T, typename Encoder, int kPieces, bool kPerGroup, bool kGathers = false,
          bool kStages = kGathers && kPieces == 4>
__global__ void __maxnreg__(kMostRegisters<kStages>) quantize_kernel(const __grid_constant__ Job job) {
  using Held = Holding<kPieces>;
  __shared__ uint32_t of_warps[32];
  release_next_kernel();
  if (blockIdx.x >= job.quantizers) return job.head.prefetch(blockIdx.x - job.quantizers);
  int row, part;
  job.ctas_per_row(row, part, blockIdx.x);
  const int column = Held::first_column(part * blockDim.x + threadIdx.x);
  const int columns_left = job.x.columns - column;
  const uint16_t* x = static_cast<const uint16_t*>(job.x.data) + row * job.x.stride;
  Sources sources[kPieces];
  if constexpr (kGathers) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) sources[i] = Sources(job.order, column + Held::offset(i));
  }
  await_previous_kernel();
  if constexpr (kStages) {
    uint16_t* const staged = reinterpret_cast<uint16_t*>(shared_memory());
    stage_row(staged, x, job.x.columns);
    await_all_copies();
    __syncthreads();
    x = staged;
  }

  // There are registers for four loads in flight. They go to the survey, or else to the pieces.
  const bool surveys = !kPerGroup && !kStages && job.ctas_per_row > 1;
  Extent<T> extent;
  if (surveys && kPieces == 1) extent = survey_row<T, kGathers ? 2 : 4>(x, job.x.columns);
  uint4 pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i)
    pieces[i] = kGathers ? sources[i].pick(x, job.x.columns)
                         : load_piece(x + column + Held::offset(i), columns_left - Held::offset(i));
  if (surveys && kPieces > 1) extent = survey_row<T, 1>(x, job.x.columns);
  extent.include(pieces);
  if constexpr (kPerGroup) {
    extent.template share<Held::kLanesPerStep>();
  } else {
    extent = share_in_cta(extent, of_warps);
    if (job.rule.scope == Scope::kTensor && extent.finite()) extent = surveyed_extent<T>(job, row);
  }

  const ActivationRule rule = Encoder::narrowed(job.rule);
  const Quantizer<T> quantizer(rule, extent, kPerGroup ? 0 : rule.owner_of(row));
  if (kPerGroup ? column % kStepColumns == 0 && columns_left > 0 : column == 0) {
    job.scales[int64_t(unsigned(column) / kStepColumns) * job.x.rows + row] = quantizer.scale;
    if (!kPerGroup && rule.asymmetric && job.offsets != nullptr) job.offsets[row] = quantizer.zero * quantizer.scale;
  }
  store_codes<T>(job, row, column, Encoder{quantizer}, pieces);
}

template <typename T, typename Encoder, int kPieces>
void launch_holding(Job job, int most_threads, int device, cudaStream_t stream) {
  const int threads = ceil_div(job.padded_columns, kStepColumns) * Holding<kPieces>::kLanesPerStep;
  job.ctas_per_row = ceil_div(threads, most_threads);
  job.quantizers = job.x.rows * job.ctas_per_row;
  Grid grid{job.quantizers + job.head.ctas, round_up<int>(ceil_div<int>(threads, job.ctas_per_row), 32)};
  grid.leaves_shared_memory = job.x.rows <= device_traits(device).sm_count;
  if (job.order.sources != nullptr) {
    if (kPieces > 1) grid.shared_bytes = 2 * job.x.columns;
    return launch_kernel<quantize_kernel<T, Encoder, kPieces, /*kPerGroup=*/false, /*kGathers=*/true>>(grid, device,
                                                                                                       stream, job);
  }
  if (job.rule.scope == Scope::kGroup)
    launch_kernel<quantize_kernel<T, Encoder, kPieces, /*kPerGroup=*/true>>(grid, device, stream, job);
  else launch_kernel<quantize_kernel<T, Encoder, kPieces, /*kPerGroup=*/false>>(grid, device, stream, job);
}

bool has_few_rows(int rows, int sms) { return rows <= sms / 8; }

template <typename T>
void launch_job(Job job, int device, cudaStream_t stream) {
  const int sms = device_traits(device).sm_count;
  if (job.rule.scope == Scope::kTensor) {
    job.surveyors = std::min(job.x.rows, kMaxSurveyors);
    Grid grid{job.surveyors, kSurveyThreads};
    grid.leaves_shared_memory = job.x.rows <= sms;
    launch_kernel<survey_kernel<T>>(grid, device, stream, job);
  }
  // With few rows, the time is one thread's chain of instructions, and small CTAs fit beside those of two GEMMs.
  // Where a scale spans one step, a CTA need not see the whole row, and that pays for more rows.
  const bool per_group = job.rule.scope == Scope::kGroup;
  with_encoder<T>(job.rule, [&](auto encoder) {
    using Encoder = decltype(encoder);
    if (has_few_rows(job.x.rows, sms) || (per_group && job.x.rows <= sms))
      launch_holding<T, Encoder, 1>(job, 512, device, stream);
    else launch_holding<T, Encoder, 4>(job, per_group ? 256 : kMaxThreads, device, stream);
  });
}

// Scratch memory is [codes | scales | offsets | extents]. Rows of codes are whole steps, which TMA reads fastest.
struct ScratchLayout {
  int padded_columns;
  int64_t scales, offsets, extents, end;

  ScratchLayout(const Problem& problem, Form form) : padded_columns(problem.steps * kStepColumns) {
    const Operand& x = problem.x;
    const ActivationRule& rule = problem.rule;
    const int64_t column_bytes = x.rows * int64_t(sizeof(float));
    scales = int64_t(x.rows) * padded_columns * (form == Form::kWide ? 2 : 1);
    offsets = scales + column_bytes * (rule.scope == Scope::kGroup ? ceil_div(x.columns, kStepColumns) : 1) +
              kMaxTileTokens * sizeof(float);  // an epilogue reads a whole tile's scales
    extents = offsets + column_bytes;
    end = extents + kMaxSurveyors * sizeof(uint32_t);
  }
};

}  // namespace

int64_t quantize_scratch_bytes(const Problem& problem, Form form) { return ScratchLayout(problem, form).end; }

bool quantizer_gathers(const Problem& problem, Form form, const DeviceTraits& traits) {
  return problem.rule.type != DType::kNone && problem.rule.scope != Scope::kGroup && form != Form::kRaw &&
         (has_few_rows(problem.m, traits.sm_count) || problem.steps * kStepColumns <= kMostStagedColumns);
}

void quantize_activations(Problem& problem, Form form, uint8_t* scratch, int device, cudaStream_t stream) {
  Operand& x = problem.x;
  const ActivationRule& rule = problem.rule;
  const ScratchLayout layout(problem, form);
  Job job{x, rule, form, layout.padded_columns};
  // The GEMM can start only when this kernel has, and memory would idle until then.
  const DeviceTraits& traits = device_traits(device);
  if (traits.hopper && x.rows <= traits.sm_count && !problem.routed.list) job.head = WeightHead(problem);
  job.order = problem.order;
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
