#include "common/expand.h"
#include "common/fp4.cuh"
#include "common/launch.cuh"
#include "common/records.cuh"

namespace qlinear {
namespace {

constexpr int kWarps = 4;
constexpr int kRowWords = kStepColumns / 2;

// A lane's share of a tiled block, as the A fragments of its slices.
template <typename T, typename Codes>
__device__ void dequantize_block(Fragment (&a)[kSlices], const TiledWeight& weight, int strip, int step, int lane) {
  const RecordReader reader(weight, lane);
  Codes codes;
  codes.load(weight.codes_at(step, strip), lane);
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    const uint8_t* const record =
        weight.groups_at(step, strip) + slice / 2 * weight.groups_per_step / 4 * weight.group_bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 values;
      float factor;
      if constexpr (kIsFp4<Codes>) {
        using Scaling = Fp4Scaling<bf16, Codes>;
        values = widen(as_pair<bf16>(Scaling{reader.fp4_scales(record)}(codes, slice, i)));
        factor = Scaling::output_factor(
            static_cast<const float*>(weight.channels)[strip * kStripChannels + lane / 4 * 2 + i % 2]);
      } else {
        values = widen(Centering<fp16, Codes>(reader.zeros(record))(codes, slice, i));
        factor = i % 2 ? reader.scales(record).y : reader.scales(record).x;
      }
      a[slice][i] = as_bits(round_pair<T>(values.x * factor, values.y * factor));
    }
  }
}

// A warp takes one block. Tiled ones pass through shared memory, so that every store fills whole lines.
template <typename T, typename Codes>
__global__ void __launch_bounds__(kWarps * 32)
    expand_kernel(const __grid_constant__ Problem problem, int first_strip, int blocks, Divisor steps, uint4* out) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, block = blockIdx.x * kWarps + warp;
  if (block >= blocks) return await_previous_kernel();
  int strip, step;
  steps(strip, step, block);
  const auto row_of = [&](int pass) { return 2 * pass + lane / 16; };

  uint4 pieces[kStripChannels / 2];
  if constexpr (Codes::kTiled) {
    __shared__ __align__(16) uint32_t rows[kWarps][kStripChannels][kRowWords];
    Fragment a[kSlices];
    dequantize_block<T, Codes>(a, problem.tiled, first_strip + strip, step, lane);
#pragma unroll
    for (int i = 0; i < 4 * kSlices; ++i)
      rows[warp][lane / 4 * 2 + i % 2][(i / 2 ^ lane / 4) * 4 + lane % 4] = a[i / 4][i % 4];
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kStripChannels / 2; ++pass)
      pieces[pass] = reinterpret_cast<const uint4*>(rows[warp][row_of(pass)])[lane % 16 ^ pass];
  } else {
    const Operand& weight = problem.plain;
    const int column =
        min(step * kStepColumns + lane % 16 * 8, weight.columns - 8);  // past K, any finite weight will do
#pragma unroll
    for (int pass = 0; pass < kStripChannels / 2; ++pass) {
      const int row = min((first_strip + strip) * kStripChannels + row_of(pass), weight.rows - 1);
      const uint2 eight =
          *reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(weight.data) + row * weight.stride + column);
      const float scale = *weight.scales.at(row, step);
      Codes codes;
      codes.words[0] = eight.x, codes.words[1] = eight.y;
      const auto pair = [&](int slice, int i) {
        const float2 values = widen(Centering<fp16, Codes>()(codes, slice, i));
        return as_bits(round_pair<T>(values.x * scale, values.y * scale));
      };
      pieces[pass] = {pair(0, 0), pair(0, 2), pair(1, 0), pair(1, 2)};
    }
  }

  await_previous_kernel();
#pragma unroll
  for (int pass = 0; pass < kStripChannels / 2; ++pass)
    out[(int64_t(strip * kStripChannels + row_of(pass)) * problem.steps + step) * 16 + lane % 16] = pieces[pass];
}

}  // namespace

void launch_expand(const Problem& problem, DType weight_type, int first_strip, int strips, void* out, int device,
                   cudaStream_t stream) {
  const int blocks = strips * problem.steps;
  const auto launch = [&](auto codes) {
    using Codes = decltype(codes);
    using Half = std::conditional_t<kIsFp4<Codes>, bf16, fp16>;
    require(!kIsFp4<Codes> || problem.x.type == DType::kBFloat16, "FP4 is expanded only to bfloat16");
    const auto run = problem.x.type == DType::kBFloat16
                         ? launch_kernel<expand_kernel<bf16, Codes>, Problem, int, int, Divisor, uint4*>
                         : launch_kernel<expand_kernel<Half, Codes>, Problem, int, int, Divisor, uint4*>;
    run({ceil_div(blocks, kWarps), kWarps * 32}, device, stream, problem, first_strip, blocks, Divisor(problem.steps),
        static_cast<uint4*>(out));
  };
  require(!is_float(problem.tiled.zero_type) && (problem.plain.data == nullptr || weight_type == DType::kE4m3),
          "this weight cannot be expanded");
  switch (weight_type) {
    case DType::kInt4: return launch(Int4{});
    case DType::kInt8: return launch(Int8{});
    case DType::kMxfp4: return launch(Mxfp4{});
    case DType::kNvfp4: return launch(Nvfp4{});
    default: return launch(PlainE4m3{});
  }
}

}  // namespace qlinear
