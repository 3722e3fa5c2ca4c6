// The streaming kernel's pipeline: a ring of stages in shared memory that one warp fills and drains alone.
#pragma once

#include "common/tiles.cuh"
#include "sm80/async_copy.cuh"
#include "sm90/tma.cuh"

namespace qlinear::stream {

constexpr int kMaxStages = 4;
constexpr int kRowBytes = kStepColumns * 2;  // one token's share of a step

// Shared memory is [every warp's stages | every warp's barriers].
// A stage is [codes | groups | x], with only as many rows of x as there are tokens.
struct RingShape {
  int stages;
  int stage_bytes;
  int warp_bytes;
  int x_offset;
};

// Where the 16-byte piece `chunk` of a row of x lies. The XOR spreads a column of pieces over all banks.
__device__ inline int x_position(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// Fetches the steps `warp`, `warp + warps`, ... in order.
//
// x always comes by cp.async. Those copies return in order across the SM, so on Hopper the weights come by
// bulk copy instead: otherwise x, an L2 hit, would queue behind the next kernel's prefetch from DRAM.
template <typename C>
class WarpRing {
 public:
  __device__ WarpRing(const Problem& problem, const RingShape& shape, uint8_t* shared, Tile tile, int rows, int warp,
                      int warps, int lane)
      : problem_(problem), shape_(shape), rows_(rows), warps_(warps), lane_(lane), step_(warp) {
    stages_ = shared + warp * shape.warp_bytes;
    barriers_ = reinterpret_cast<Barrier*>(shared + warps * shape.warp_bytes) + warp * kMaxStages;
    strip_ = tile.strip;
    strips_ = min(C::kStrips, problem.weight.strips - tile.strip);
    column_ = warp * kStepColumns + lane % 16 * 8;
    x_ = static_cast<const typename C::Element*>(problem.x) + (tile.token + lane / 16) * problem.x_stride;
#if __CUDA_ARCH__ >= 900
    if (lane < kMaxStages) barriers_[lane].init(1);
    cutlass::arch::fence_barrier_init();
    __syncwarp();
#endif
  }

  __device__ void fetch_weights(int stage) {
    const PackedWeight& weight = problem_.weight;
    uint8_t* const target = stages_ + stage * shape_.stage_bytes;
    const uint8_t* codes = weight.codes_at(step_, strip_);
    const uint8_t* groups = weight.groups_at(step_, strip_);
    const int code_bytes = strips_ * kBlockBytes, group_bytes = strips_ * weight.block_group_bytes();
#if __CUDA_ARCH__ >= 900
    if (cute::elect_one_sync()) {
      const CacheHint hint = problem_.m <= C::kTokens ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
      barriers_[stage].arrive_and_expect_tx(code_bytes + group_bytes);
      copy_bulk(target, codes, code_bytes, barriers_[stage], hint);
      copy_bulk(target + C::kCodeBytes, groups, group_bytes, barriers_[stage], hint);
    }
#else
    copy_with_warp<C::kCodeBytes>(target, codes, code_bytes, lane_);
    copy_with_warp<C::kStrips * C::kGroups * kMaxGroupBytes>(target + C::kCodeBytes, groups, group_bytes, lane_);
#endif
    step_ += warps_;
  }

  // Half a warp copies a row.
  __device__ void fetch_activations(int stage) {
    uint8_t* const target = stages_ + stage * shape_.stage_bytes + shape_.x_offset;
    const bool inside = column_ < problem_.k;
    const auto* source = x_ + (inside ? column_ : 0);
#pragma unroll
    for (int pair = 0; pair < C::kTokens; pair += 2, source += 2 * problem_.x_stride) {
      const int row = pair + lane_ / 16;
      if (row < rows_) copy_async_or_zero(target + x_position(row, lane_ % 16), source, inside);
    }
    column_ += warps_ * kStepColumns;
  }

  // Ends one stage's fetches. Call it for every stage in turn, even past the last step: await counts on that.
  __device__ void commit() const { cute::cp_async_fence(); }

  __device__ const uint8_t* await(RingCursor cursor) const {
#if __CUDA_ARCH__ >= 900
    barriers_[cursor.stage].wait(cursor.phase);
#endif
    await_copies<kMaxStages - 1>(shape_.stages - 1);
    __syncwarp();
    return stages_ + cursor.stage * shape_.stage_bytes;
  }

 private:
  const Problem& problem_;
  const RingShape& shape_;
  int rows_, warps_, lane_, step_, column_, strip_, strips_;
  uint8_t* stages_;
  Barrier* barriers_;
  const typename C::Element* x_;
};

}  // namespace qlinear::stream
