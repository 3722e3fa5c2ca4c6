// The streaming kernel's pipeline: a few stages of shared memory that one warp fills and drains alone.
//
// A call lasts a few microseconds, in which an SM can issue only some hundred instructions for each of its warps.
// That is why the copies are cp.async, which needs no barrier set up, and why a fetch keeps no state.
#pragma once

#include "common/async_copy.cuh"
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/tiles.cuh"

namespace qlinear::stream {

constexpr int kPlainRecordBytes = kStripChannels * sizeof(float);  // a plain weight's scales, for one strip

// Shared memory is [every warp's ring | what the Input keeps]. A stage is [codes | groups | the Input's].
struct RingShape {
  int x_offset;
  int stage_bytes;
  int warp_bytes;
  int group_bytes;   // of one strip
  CacheHint policy;  // for the codes
};

// Of the lane's own copies.
template <int kStages>
__device__ inline void await_stage() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
}

// A lane's place in its CTA, and the CTA's tokens.
struct Place {
  int first_token, rows;
  int warp, warps;
  unsigned lane;
};

// Copies a tile's share of a tiled weight as it lies.
template <typename C>
class TiledSource {
 public:
  __device__ TiledSource(const Problem& problem, const RingShape& shape, Tile tile, unsigned lane)
      : weight_(problem.tiled), shape_(shape), strips_(problem.strips - tile.strip), offset_(lane * 16) {
    const unsigned first = tile.expert_strip + tile.strip;
    codes_ = kept_whole(weight_.codes + (first * C::Codes::kBlockBytes + offset_));
    groups_ = kept_whole(weight_.groups + (first * shape.group_bytes + offset_));
    group_bytes_left_ = min(C::kStrips, strips_) * shape.group_bytes - offset_;
  }

  __device__ void fetch(uint8_t* stage, unsigned step) const {
    uint8_t* const target = kept(stage + offset_);
    const uint8_t* const codes = codes_ + uint64_t(step) * weight_.step_bytes;
    const uint8_t* const groups = groups_ + uint64_t(step >> weight_.span_shift) * weight_.span_bytes;
#pragma unroll
    for (int at = 0; at < C::kCodeBytes; at += 512) {
      const int strip = at / C::Codes::kBlockBytes;
      if (strip == 0 || strip < strips_) copy_async(target + at, codes + at, shape_.policy);
    }
#pragma unroll
    for (int at = 0; at < C::kStrips * C::kGroups * kMaxGroupBytes; at += 512) {
      if (at < group_bytes_left_) copy_async(target + C::kCodeBytes + at, groups + at);
    }
  }

  __device__ void load(typename C::Codes& codes, const uint8_t* block) const { codes.load(block + offset_, 0); }

 private:
  const TiledWeight& weight_;
  const RingShape& shape_;
  const uint8_t *codes_, *groups_;
  int strips_, offset_, group_bytes_left_;
};

// Copies rows of a plain weight, with eight lanes to a row, and an fp32 scale for each. A lane then gets 16 adjacent
// columns in each half step, and reads x to match. Every other pair of rows has its halves swapped, to use all banks.
template <typename C>
class PlainSource {
  static constexpr int kChannels = C::kStrips * kStripChannels, kScales = (kChannels + 31) / 32;

 public:
  __device__ PlainSource(const Problem& problem, const RingShape& shape, Tile tile, unsigned lane)
      : weight_(problem.plain), shape_(shape), lane_(lane) {
    const int first = (tile.expert_strip + tile.strip) * kStripChannels;
    codes_ =
        kept_whole(static_cast<const uint8_t*>(weight_.data) + uint64_t(first + lane / 8) * stride() + lane % 8 * 16);
    rows_left_ = weight_.rows - first - lane / 8;
#pragma unroll
    for (int i = 0; i < kScales; ++i)
      scales_[i] = weight_.scales.at(min(first + 32 * i + int(lane), weight_.rows - 1), 0);
  }

  __device__ void fetch(uint8_t* stage, unsigned step) const {
    uint8_t* const target = kept(stage + (lane_ ^ lane_ / 16 * 4) * 16);
    const unsigned column = step * kStepColumns;
    const int rows = column + lane_ % 8 * 16 < weight_.columns ? rows_left_ : 0;
    const uint8_t* codes = codes_ + column;
#pragma unroll
    for (int row = 0; row < kChannels; row += 4)
      copy_async(target + row * kStepColumns, codes + uint64_t(row) * stride(), shape_.policy, /*inside=*/row < rows);
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      float* const scale = reinterpret_cast<float*>(stage + C::kCodeBytes) + 32 * i + lane_;
      if (32 * i + lane_ % 32 < kChannels) copy_float_async(scale, scales_[i] + step * weight_.scales.step_stride);
    }
  }

  __device__ void load(typename C::Codes& codes, const uint8_t* block) const {
    const int own = lane_ / 4 * 2 * kStepColumns + lane_ % 8 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(codes.words)[i] =
          *reinterpret_cast<const uint4*>(block + (own ^ i / 2 * 64) + i % 2 * kStepColumns);
    }
  }

 private:
  __device__ unsigned stride() const { return weight_.stride; }

  const Operand& weight_;
  const RingShape& shape_;
  const uint8_t* codes_;
  const float* scales_[kScales];
  unsigned lane_;
  int rows_left_;
};

// Holds the steps `warp`, `warp + warps`, ... in turn. Each is one group of copies, even if it lies past the last.
template <typename C>
struct WarpRing {
  const Problem& problem;
  const RingShape& shape;
  uint8_t* memory;
  Place place;
  std::conditional_t<C::Codes::kTiled, TiledSource<C>, PlainSource<C>> weights;

  __device__ WarpRing(const Problem& problem, const RingShape& shape, uint8_t* shared, Tile tile, Place place)
      : problem(problem),
        shape(shape),
        memory(kept_uniform(shared + place.warp * shape.warp_bytes)),
        place(place),
        weights(problem, shape, tile, place.lane) {}

  // Before the previous kernel has finished. Only one stage yet, since replies reach an SM in order, and x would wait
  // behind them all.
  __device__ void start() const {
    if (has_step(0)) weights.fetch(stage(0), step(0));
  }

  // And the rest.
  template <typename Input>
  __device__ void fill(Input& input) const {
    if (has_step(0)) input.fetch(stage(0), step(0));
    input.begin();
    cute::cp_async_fence();
#pragma unroll
    for (int turn = 1; turn < C::kStages; ++turn) {
      if (has_step(turn)) input.fetch(stage(turn), step(turn)), weights.fetch(stage(turn), step(turn));
      cute::cp_async_fence();
    }
    input.settle();
  }

  // Calls use(stage) for every step, as it arrives.
  template <typename Input, typename Use>
  __device__ void drain(const Input& input, Use use) const {
    uint8_t* now = memory;
#pragma unroll 1
    for (int current = step(0); current < problem.steps; current += place.warps) {
      await_stage<C::kStages>();
      __syncwarp();
      use(now);
      __syncwarp();
      if (const int next = current + C::kStages * place.warps; next < problem.steps) {
        input.fetch(now, next);
        weights.fetch(now, next);
      }
      cute::cp_async_fence();
      now = now == stage(C::kStages - 1) ? memory : now + shape.stage_bytes;
    }
  }

 private:
  __device__ uint8_t* stage(int turn) const { return memory + turn * shape.stage_bytes; }
  __device__ int step(int turn) const { return place.warp + turn * place.warps; }
  __device__ bool has_step(int turn) const { return step(turn) < problem.steps; }
};

}  // namespace qlinear::stream
