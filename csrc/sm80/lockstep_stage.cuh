// How the lockstep kernels' operands get into a stage of shared memory, and out of it. A stage holds one step.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "common/async_copy.cuh"
#include "common/codes.cuh"
#include "common/launch.cuh"

namespace qlinear::lockstep {

// Where the 16-byte piece `chunk` of a row lies, within that row. The XOR keeps both ldmatrix and the loads of two
// neighbouring rows free of bank conflicts.
template <int kRowBytes>
__device__ inline int swizzled(int row, int chunk) {
  return (chunk ^ (kRowBytes == 128 ? row % 2 * 4 + row % 8 / 2 : row % 8)) * 16;
}

// The columns that a lane multiplies: those that the tensor cores expect, or 16 adjacent ones of each half step. A
// sum does not mind, if both operands agree.
enum class Columns { kStandard, kAdjacent };

template <Columns kColumns>
__device__ inline uint4 load_piece(const uint8_t* source) {
  if constexpr (kColumns == Columns::kAdjacent) return *reinterpret_cast<const uint4*>(source);
  uint4 piece;
  cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), piece.x, piece.y, piece.z, piece.w);
  return piece;
}

// In one instruction, where the compiler would take five.
template <typename T>
__device__ inline const T* rows_on(const T* first, int rows, unsigned stride) {
  const T* later;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(later) : "r"(stride), "r"(int(rows * sizeof(T))), "l"(first));
  return later;
}

// The tile's rows of x, which the whole CTA copies. Past the end of a row it writes zeros.
template <typename X, Columns kColumns, int kTokens, int kWarps>
class InputRows {
 public:
  static constexpr int kRowBytes = kStepColumns * sizeof(X), kBytes = kTokens * kRowBytes;
  static constexpr int kLanesPerRow = kRowBytes / 16, kPassRows = 32 * kWarps / kLanesPerRow;

  __device__ InputRows(const Operand& x, const Tile& tile, int lane) : stride_(x.stride) {
    const int row = threadIdx.x / kLanesPerRow, chunk = threadIdx.x % kLanesPerRow, column = chunk * 16 / sizeof(X);
    source_ = static_cast<const X*>(x.data) + (tile.token + row) * x.stride + column;
    target_ = kept(position(row, chunk));
    rows_left_ = min(kTokens, tile.end - tile.token) - row;
    columns_left_ = x.columns - column;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool is_standard = kColumns == Columns::kStandard;
      read_at_[i] = kept(is_standard ? position(lane % 8, 4 * i + lane / 8) : position(lane / 4, lane % 4 * 2 + i));
    }
  }

  __device__ void copy(uint8_t* stage) const {
#pragma unroll
    for (int row = 0; row < kTokens; row += kPassRows) {
      if (row < rows_left_)
        copy_async(stage + target_ + row * kRowBytes, rows_on(source_, row, stride_), columns_left_ > 0);
    }
  }

  __device__ void advance(bool has_more) {
    source_ += kStepColumns, columns_left_ -= kStepColumns;
    if (!has_more) rows_left_ = 0;
  }

  // Two B fragments of an octet of tokens.
  __device__ uint4 read(const uint8_t* stage, int octet, int piece) const {
    return load_piece<kColumns>(stage + read_at_[piece % 2] + piece / 2 * 128 + octet * 8 * kRowBytes);
  }

 private:
  __device__ static int position(int row, int chunk) { return row * kRowBytes + swizzled<kRowBytes>(row, chunk); }

  const X* source_;
  unsigned stride_;
  int target_, rows_left_, columns_left_, read_at_[2];
};

// A warp's share of a stage: its strips' codes, and their records.
struct WarpSlots {
  int codes, records;
};

// A warp's own strips of a tiled weight.
template <typename Codes, Columns, int kStrips>
class TiledStrips {
 public:
  __host__ __device__ static int record_bytes(const Problem& problem) { return problem.tiled.block_group_bytes(); }

  // `strip` counts within the tile's expert.
  __device__ TiledStrips(const Problem& problem, const Tile& tile, int strip, WarpSlots slots, int lane)
      : weight_(problem.tiled),
        codes_(weight_.codes_at(0, tile.expert_strip + strip) + lane * 16),
        records_(weight_.groups_at(0, tile.expert_strip + strip) + lane * 16),
        strips_(min(kStrips, problem.strips - strip)),
        record_bytes_left_(strips_ * record_bytes(problem) - lane * 16),
        slots_{kept(slots.codes + lane * 16), kept(slots.records + lane * 16)} {}

  __device__ void copy(uint8_t* stage) const {
#pragma unroll
    for (int offset = 0; offset < kStrips * Codes::kBlockBytes; offset += 512) {
      if (offset / Codes::kBlockBytes < strips_) copy_async(stage + slots_.codes + offset, codes_ + offset);
    }
#pragma unroll
    for (int offset = 0; offset < kStrips * kMaxGroupsPerStep * kMaxGroupBytes; offset += 512) {
      if (offset < record_bytes_left_) copy_async(stage + slots_.records + offset, records_ + offset);
    }
  }

  __device__ void advance(int next_step, bool has_more) {
    codes_ += weight_.step_bytes;
    if ((next_step & ((1 << weight_.span_shift) - 1)) == 0) records_ += weight_.span_bytes;
    if (!has_more) strips_ = record_bytes_left_ = 0;
  }

  __device__ Codes read(const uint8_t* stage, int strip) const {
    Codes codes;
    codes.load(stage + slots_.codes + strip * Codes::kBlockBytes, 0);
    return codes;
  }

 private:
  const TiledWeight& weight_;
  const uint8_t *codes_, *records_;
  int strips_, record_bytes_left_;
  WarpSlots slots_;
};

// The same of a plain weight. Its rows stay rows, and a strip's record is one float32 scale for each.
template <typename Codes, Columns kColumns, int kStrips>
class PlainStrips {
 public:
  __host__ __device__ static int record_bytes(const Problem&) { return kStripChannels * sizeof(float); }

  __device__ PlainStrips(const Problem& problem, const Tile& tile, int strip, WarpSlots slots, int lane)
      : weight_(problem.plain),
        rows_left_(problem.n - strip * kStripChannels - lane / 8),
        columns_left_(weight_.columns - lane % 8 * 16),
        has_scale_(lane < kStrips * kStripChannels),
        slots_{kept(slots.codes + position(lane / 8, lane % 8)), kept(slots.records + lane * sizeof(float))} {
    static_assert(kStrips <= 2, "a lane copies one scale");
    const int first = (tile.expert_strip + strip) * kStripChannels;
    codes_ = static_cast<const uint8_t*>(weight_.data) + (first + lane / 8) * weight_.stride + lane % 8 * 16;
    scale_ = weight_.scales.at(min(first + lane, weight_.rows - 1), 0);
    const bool is_standard = kColumns == Columns::kStandard;
    read_at_ = kept(slots.codes + (is_standard ? position(lane % 8 * 2 + lane / 8 % 2, lane / 16)
                                               : position(lane / 4 * 2, lane % 4)));
  }

  __device__ void copy(uint8_t* stage) const {
#pragma unroll
    for (int row = 0; row < kStrips * kStripChannels; row += 4) {
      uint8_t* const target = stage + (slots_.codes ^ swizzled<128>(row / 2, 0)) + row * kStepColumns;
      if (row < rows_left_) copy_async(target, rows_on(codes_, row, weight_.stride), columns_left_ > 0);
    }
    if (has_scale_) copy_float_async(reinterpret_cast<float*>(stage + slots_.records), scale_);
  }

  __device__ void advance(int, bool has_more) {
    codes_ += kStepColumns, columns_left_ -= kStepColumns, scale_ += weight_.scales.step_stride;
    if (!has_more) rows_left_ = 0, has_scale_ = false;
  }

  __device__ Codes read(const uint8_t* stage, int strip) const {
    Codes codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = read_at_ ^ (kColumns == Columns::kStandard ? position(0, 2 * i) : position(i % 2, i / 2 * 4));
      const uint4 piece = load_piece<kColumns>(stage + own + strip * Codes::kBlockBytes);
      const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        codes.words[kColumns == Columns::kStandard ? Codes::index(2 * i + j / 2, j % 2) : 4 * i + j] = words[j];
    }
    return codes;
  }

 private:
  // A lane's two rows are neighbours, and share their swizzle.
  __device__ static int position(int row, int chunk) { return row * kStepColumns + swizzled<128>(row / 2, chunk); }

  const Operand& weight_;
  const uint8_t* codes_;
  const float* scale_;
  int rows_left_, columns_left_, read_at_;
  bool has_scale_;
  WarpSlots slots_;
};

}  // namespace qlinear::lockstep
