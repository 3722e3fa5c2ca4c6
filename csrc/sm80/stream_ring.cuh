// The streaming kernel's pipeline: shared memory that one warp fills and drains alone.
#pragma once

#include "common/async_copy.cuh"
#include "common/bulk_copy.cuh"
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/tiles.cuh"

namespace qlinear::stream {

constexpr int kMaxStages = 4;
constexpr int kPlainRecordBytes = kStripChannels * sizeof(float);  // a plain weight's scales, for one strip
constexpr int kRowBytes = kStepColumns * 2;                        // one token's share of a step

// Where the 16-byte piece `chunk` of a row of x lies. The XOR spreads a column of pieces over all banks.
// Padding the rows would too, but cp.async is several times slower into rows that are not aligned.
__device__ inline int x_position(int row, int chunk) { return row * kRowBytes + (chunk ^ row % 8) * 16; }

// Shared memory is [every warp's ring | every warp's Ledger | all of x, if the kernel quantizes it].
// A ring is [stages of codes and groups | one step of x], with only as many rows of x as there are tokens.
struct RingShape {
  int stages;
  int stage_bytes;
  int x_offset;
  int warp_bytes;
};

struct Ledger {
  Barrier weights_arrived[kMaxStages];
  uint32_t extents[8];  // for fused quantization: this warp's share of each token's
};

// Fetches the weights of the steps `warp`, `warp + warps`, ... in order.
// On Hopper, tiled weights come by bulk copy, which takes one lane two copies a step.
template <typename C>
class WarpRing {
  static constexpr bool kBulk = kHopperCode && C::Codes::kTiled;

 public:
  __device__ WarpRing(const Problem& problem, const RingShape& shape, uint8_t* memory, Ledger& ledger, Tile tile,
                      int warp, int warps, int lane)
      : problem_(problem),
        shape_(shape),
        memory_(memory),
        barriers_(ledger.weights_arrived),
        warps_(warps),
        lane_(lane),
        step_(warp),
        strip_(tile.expert_strip + tile.strip),
        strips_(min(C::kStrips, problem.strips - tile.strip)) {
    if constexpr (kBulk) {
      if (cute::elect_one_sync()) {
#pragma unroll
        for (int stage = 0; stage < kMaxStages; ++stage) barriers_[stage].init(1);
      }
      cutlass::arch::fence_barrier_init();
      __syncwarp();
    }
  }

  __device__ uint8_t* at(int stage) const { return memory_ + stage * shape_.stage_bytes; }

  // Call this after every fetch of x, and even past the last step: await counts on that.
  __device__ void fetch_weights(int stage, int count = 1) {
#pragma unroll 1
    for (; count > 0 && step_ < problem_.steps; --count, ++stage, step_ += warps_) {
      if constexpr (C::Codes::kTiled) fetch_tiled(stage);
      else fetch_plain(stage);
    }
    if constexpr (!kBulk) cute::cp_async_fence();
  }

  // Asks L2 for the weights of the next steps.
  __device__ void prefetch_weights(int count) const {
    if constexpr (kBulk) {
      const TiledWeight& weight = problem_.tiled;
      if (!cute::elect_one_sync()) return;
#pragma unroll 1
      for (int step = step_; count > 0 && step < problem_.steps; --count, step += warps_) {
        prefetch_bulk(weight.codes_at(step, strip_), strips_ * C::Codes::kBlockBytes);
        prefetch_bulk(weight.groups_at(step, strip_), strips_ * weight.block_group_bytes());
      }
    }
  }

  // For a stage, and for the last fetch of x.
  __device__ void await(RingCursor cursor) const {
    asm volatile("cp.async.wait_group %0;" ::"n"(kBulk ? 0 : 1) : "memory");
    if constexpr (kBulk) barriers_[cursor.stage].wait(cursor.phase);
    __syncwarp();
  }

 private:
  __device__ void fetch_tiled(int stage) const {
    const TiledWeight& weight = problem_.tiled;
    const uint8_t* codes = weight.codes_at(step_, strip_);
    const uint8_t* groups = weight.groups_at(step_, strip_);
    const int code_bytes = strips_ * C::Codes::kBlockBytes, group_bytes = strips_ * weight.block_group_bytes();
    if constexpr (kBulk) {
      if (!cute::elect_one_sync()) return;
      const bool reads_once = problem_.m <= C::kTokens || problem_.routed.reads_once;
      const CacheHint hint = reads_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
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
  uint8_t* memory_;
  Barrier* barriers_;
  int warps_, lane_, step_, strip_, strips_;
};

}  // namespace qlinear::stream
