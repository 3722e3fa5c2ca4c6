// Asks L2 for the weights that a GEMM will read first.
#pragma once

#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>

#include "common/problem.h"
#include "common/registers.cuh"

namespace qlinear {

__device__ inline void prefetch_bulk(const void* data, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes) : "memory");
#endif
}

// The first steps of a weight, as evenly spaced pieces, for the kernel before the GEMM.
struct WeightHead {
  // About what memory delivers while a kernel starts. Any more delays x, and with it the GEMM.
  static constexpr int kTiledBytes = 4 << 20, kPlainBytes = 8 << 20;
  static constexpr int kCtas = 32;
  static constexpr int kTiledPieceBytes = 4096;

  const uint8_t* data;
  int64_t stride;
  int pieces, piece_bytes;
  int ctas;  // that share the work; none by default

  WeightHead() = default;

  explicit WeightHead(const Problem& problem) : ctas(kCtas) {
    if (const Operand& plain = problem.plain; plain.data != nullptr) {
      data = static_cast<const uint8_t*>(plain.data);
      stride = plain.stride;
      piece_bytes = std::min(plain.columns, round_up(ceil_div(kPlainBytes, plain.rows), kStepColumns));
      pieces = std::min(plain.rows, ceil_div(kPlainBytes, piece_bytes));
    } else {
      data = problem.tiled.codes;
      stride = piece_bytes = kTiledPieceBytes;
      const int64_t extent = problem.tiled.codes_at(problem.steps - 1, problem.strips) - data;
      pieces = std::min<int64_t>(kTiledBytes, extent) / piece_bytes;
    }
  }

  // A warp's lanes ask in turn, and the GEMM waits for the last. So small CTAs leave some pieces out.
  __device__ void prefetch(int cta) const {
    if (const int piece = threadIdx.x * ctas + cta; piece < pieces) prefetch_bulk(data + piece * stride, piece_bytes);
  }
};

// The same from within a GEMM, as its first act. Its own set-up takes as long as memory does to answer.
struct FirstSteps {
  static constexpr int kBytes = 32 << 10;  // for each CTA

  const uint8_t* codes = nullptr;
  unsigned tile_bytes = 0, step_bytes = 0;
  int tiles = 0, steps = 0, steps_of_a_split = 0;

  FirstSteps() = default;

  // Only for one row of tiles, and where no quantizer has asked already.
  FirstSteps(const Problem& problem, int strips, int tokens, int splits) {
    const TiledWeight& weight = problem.tiled;
    if (weight.codes == nullptr || problem.m > tokens || problem.routed.list || problem.x.scales.data != nullptr)
      return;
    codes = weight.codes, tile_bytes = strips * weight.block_bytes, step_bytes = weight.step_bytes;
    tiles = problem.strips / strips, steps_of_a_split = problem.steps / splits;
    steps = std::min<int>(steps_of_a_split, ceil_div<int>(kBytes, tile_bytes));
  }

  // Each warp asks for one step.
  __device__ void prefetch(int tile, int split) const {
    const int step = kept_uniform(threadIdx.x / 32);
    if (tile < tiles && step < steps && cute::elect_one_sync())
      prefetch_bulk(codes + uint64_t(unsigned(split * steps_of_a_split + step)) * step_bytes + tile * tile_bytes,
                    tile_bytes);
  }
};

}  // namespace qlinear
