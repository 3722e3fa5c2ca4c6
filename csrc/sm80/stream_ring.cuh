// The streaming kernel's pipeline: a ring of stages in shared memory that one warp fills and drains alone.
#pragma once

#include "common/tiles.cuh"
#include "sm80/async_copy.cuh"
#include "sm90/tma.cuh"

namespace qlinear::stream {

constexpr int kMaxStages = 4;
constexpr int kRowBytes = kStepColumns * 2;  // one token's share of a step

// Shared memory is [every warp's stages | every warp's Ledger | all of x, if the kernel quantizes it].
// A stage is [codes | groups | x], with only as many rows of x as there are tokens, and none in that case.
struct RingShape {
  int stages;
  int stage_bytes;
  int warp_bytes;
  int x_offset;
};

struct Ledger {
  Barrier weights_arrived[kMaxStages];
  uint32_t extents[8];  // for fused quantization: this warp's share of each token's
};

// Where the 16-byte piece `chunk` of a row of x lies. The XOR spreads a column of pieces over all banks.
__device__ inline int x_position(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// Fetches the steps `warp`, `warp + warps`, ... in order.
//
// x always comes by cp.async. On Hopper, tiled weights come by bulk copy, which costs the warp two
// instructions a step and does not hold up the copies of x behind it.
template <typename C>
class WarpRing {
#if __CUDA_ARCH__ >= 900
  static constexpr bool kBulk = C::Codes::kTiled;
#else
  static constexpr bool kBulk = false;
#endif

 public:
  __device__ WarpRing(const Problem& problem, const RingShape& shape, uint8_t* stages, Ledger& ledger, Tile tile,
                      int rows, int warp, int warps, int lane)
      : problem_(problem),
        shape_(shape),
        stages_(stages),
        barriers_(ledger.weights_arrived),
        rows_(rows),
        warps_(warps),
        lane_(lane),
        step_(warp) {
    strip_ = tile.strip;
    strips_ = min(C::kStrips, problem.strips - tile.strip);
    column_ = warp * kStepColumns + lane % 16 * 8;
    x_ = static_cast<const typename C::Element*>(problem.x.data) + (tile.token + lane / 16) * problem.x.stride;
    if constexpr (kBulk) {
      if (lane < kMaxStages) barriers_[lane].init(1);
      cutlass::arch::fence_barrier_init();
      __syncwarp();
    }
  }

  __device__ void fetch_weights(int stage) {
    if constexpr (C::Codes::kTiled) fetch_tiled(stage);
    else fetch_plain(stage);
    step_ += warps_;
  }

  // Half a warp copies a row.
  __device__ void fetch_activations(int stage) {
    if constexpr (C::kFused) return;
    uint8_t* const target = at(stage) + shape_.x_offset;
    const bool inside = column_ < problem_.x.columns;
    const auto* source = x_ + (inside ? column_ : 0);
#pragma unroll
    for (int pair = 0; pair < C::kTokens; pair += 2, source += 2 * problem_.x.stride) {
      const int row = pair + lane_ / 16;
      if (row < rows_) copy_async(target + x_position(row, lane_ % 16), source, inside);
    }
    column_ += warps_ * kStepColumns;
  }

  // Ends one stage's fetches. Call it for every stage in turn, even past the last step: await counts on that.
  __device__ void commit() const { cute::cp_async_fence(); }

  __device__ uint8_t* await(RingCursor cursor) const {
    if constexpr (kBulk) barriers_[cursor.stage].wait(cursor.phase);
    await_copies<kMaxStages - 1>(shape_.stages - 1);
    __syncwarp();
    return at(cursor.stage);
  }

 private:
  __device__ uint8_t* at(int stage) const { return stages_ + stage * shape_.stage_bytes; }

  __device__ void fetch_tiled(int stage) const {
    const TiledWeight& weight = problem_.tiled;
    const uint8_t* codes = weight.codes_at(step_, strip_);
    const uint8_t* groups = weight.groups_at(step_, strip_);
    const int code_bytes = strips_ * C::Codes::kBlockBytes, group_bytes = strips_ * weight.block_group_bytes();
    if constexpr (kBulk) {
      if (!cute::elect_one_sync()) return;
      const CacheHint hint = problem_.m <= C::kTokens ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
      barriers_[stage].arrive_and_expect_tx(code_bytes + group_bytes);
      copy_bulk(at(stage), codes, code_bytes, barriers_[stage], hint);
      copy_bulk(at(stage) + C::kCodeBytes, groups, group_bytes, barriers_[stage], hint);
    } else {
      copy_with_warp<C::kCodeBytes>(at(stage), codes, code_bytes, lane_);
      copy_with_warp<C::kStrips * C::kGroups * kMaxGroupBytes>(at(stage) + C::kCodeBytes, groups, group_bytes, lane_);
    }
  }

  // Gathers row-major weights into what looks like a tiled block with fp32 scales. Only the order of the
  // columns differs: a lane gets 16 adjacent ones in each half step, and reads x to match.
  __device__ void fetch_plain(int stage) const {
    const Operand& weight = problem_.plain;
#pragma unroll
    for (int piece = 0; piece < 4 * C::kStrips; ++piece) {
      const int channel = min((strip_ + piece / 4) * kStripChannels + lane_ / 4 * 2 + piece % 2, weight.rows - 1);
      const int column = step_ * kStepColumns + piece / 2 % 2 * 64 + lane_ % 4 * 16;
      const bool inside = column < weight.columns;
      const auto* row = static_cast<const uint8_t*>(weight.data) + channel * weight.stride;
      copy_async(at(stage) + piece * 512 + lane_ * 16, row + (inside ? column : 0), inside);
    }
    float* const scales = reinterpret_cast<float*>(at(stage) + C::kCodeBytes);
    for (int i = lane_; i < C::kStrips * kStripChannels; i += 32) {
      copy_float_async(scales + i, weight.scales.at(min(strip_ * kStripChannels + i, weight.rows - 1), step_));
    }
  }

  const Problem& problem_;
  const RingShape& shape_;
  uint8_t* stages_;
  Barrier* barriers_;
  int rows_, warps_, lane_, step_, column_, strip_, strips_;
  const typename C::Element* x_;
};

}  // namespace qlinear::stream
