// The ways in which the streaming kernel gets x ready in a stage. An Input has:
//
//   Factor                               the type that it leaves x in, for the multiplications
//   stage_bytes(rows), own_bytes(...)    the shared memory that it needs in each stage, and after the rings
//   begin(), settle()                    what the whole CTA does before and after it fetches the later stages
//   fetch(stage, step)                   the copies for a step
//   prepare(stage)                       what follows once they are there. It returns the lane's two tokens' scales
#pragma once

#include "common/activations.cuh"
#include "common/registers.cuh"
#include "sm80/stream_ring.cuh"

namespace qlinear::stream {

constexpr int kDenseStages = 2;  // more are slower, where a CTA has warps enough

template <typename T>
constexpr int kRowBytes = kStepColumns * sizeof(T);  // one token's share of a step

// Where the 16-byte piece `chunk` of a row of x lies. The XOR spreads a column of pieces over all banks.
// Padding the rows would too, but cp.async is several times slower into rows that are not aligned.
template <typename T>
__device__ inline int x_position(unsigned row, unsigned chunk) {
  return row * kRowBytes<T> + (chunk ^ row % 8) * 16;
}

template <typename T>
__device__ inline const T* row_of(const Operand& x, unsigned token, unsigned column) {
  return kept_whole(static_cast<const T*>(x.data) + (uint64_t(token) * unsigned(x.stride) + column));
}

// x as it is. Eight lanes copy a row; past its end, they write zeros.
template <typename T, int kTokens>
class StreamedInput {
 public:
  using Factor = T;

  static int stage_bytes(int rows) { return rows * kRowBytes<T>; }
  static int own_bytes(const Problem&, int warps) { return 0; }

  __device__ StreamedInput(const Problem& problem, const RingShape& shape, uint8_t*, Place place) : x_(problem.x) {
    const unsigned row = place.lane / 8, chunk = place.lane % 8, column = chunk * 16 / sizeof(T);
    source_ = row_of<T>(x_, place.first_token + row, column);
    target_ = shape.x_offset + x_position<T>(row, chunk);
    rows_left_ = place.rows - row, columns_left_ = x_.columns - column;
  }

  __device__ void begin() const {}
  __device__ void settle() const {}

  __device__ void fetch(uint8_t* stage, unsigned step) const {
    const int column = step * kStepColumns;
    const T* source = kept_whole(source_ + uint64_t(step) * kStepColumns);
#pragma unroll
    for (int row = 0; row < kTokens; row += 4, source += 4 * x_.stride) {
      if (row >= rows_left_) continue;
      uint8_t* const target = stage + (target_ ^ row % 8 * 16) + row * kRowBytes<T>;
      copy_async(target, source, column < columns_left_);
      if constexpr (sizeof(T) == 2) copy_async(target + 128, source + 64, column + 64 < columns_left_);
    }
  }

  __device__ float2 prepare(uint8_t*) const { return {1.0f, 1.0f}; }

 protected:
  const Operand& x_;

 private:
  const T* source_;
  int target_, rows_left_, columns_left_;
};

// The same, and then quantized in place. Every CTA repeats that, which for a few tokens costs less than waiting for a
// kernel of its own. A stage has all the tile's rows, real or not, and a lane serves one of them.
template <typename T, int kTokens>
class QuantizedInput : public StreamedInput<T, kTokens> {
 public:
  using Factor = fp16;  // which e4m3 becomes in one instruction

  static int stage_bytes(int) { return kTokens * kRowBytes<T>; }
  static int own_bytes(const Problem&, int warps) { return warps * sizeof(Extent<T>); }

  __device__ QuantizedInput(const Problem& problem, const RingShape& shape, uint8_t* shared, Place place)
      : StreamedInput<T, kTokens>(problem, shape, shared, place),
        rule_(problem.rule),
        place_(place),
        extents_(reinterpret_cast<Extent<T>*>(shared + place.warps * shape.warp_bytes)),
        x_offset_(shape.x_offset) {}

  // Surveys the row for a scale that spans it. Behind the later stages of weights, that would take a microsecond more.
  __device__ void begin() const {
    if (!surveys()) return;
    const int thread = place_.warp * 32 + place_.lane, stride = place_.warps * 32;
    const uint4* source = reinterpret_cast<const uint4*>(row_of<T>(this->x_, place_.first_token, thread * 8));
    Extent<T> part;
#pragma unroll 1
    for (int left = this->x_.columns / 8 - thread; left > 0; left -= 4 * stride, source += 4 * stride) {
      const auto piece = [&](int i) { return source[i * stride < left ? i * stride : 0]; };
      part.include({piece(0), piece(1), piece(2), piece(3)});
    }
    part.template share<32>();
    if (place_.lane == 0) extents_[place_.warp] = part;
  }

  __device__ void settle() {
    if (!surveys()) return;
    __syncthreads();
    Extent<T> whole = place_.lane < place_.warps ? extents_[place_.lane] : Extent<T>{};
    whole.template share<32>();
    quantizer_ = Quantizer<T>(rule_, whole);
  }

  __device__ float2 prepare(uint8_t* stage) {
    const auto piece_at = [&](int i) -> Piece& {  // in any order, but using all banks
      uint8_t* const row = stage + x_offset_ + place_.lane / kLanes * kRowBytes<T>;
      return reinterpret_cast<Piece*>(row)[place_.lane % max(8, kLanes) ^ kLanes * i];
    };
    uint4 pieces[kPieces] = {};
#pragma unroll
    for (int i = 0; i < kPieces; ++i) reinterpret_cast<Piece&>(pieces[i]) = piece_at(i);
    with_encoder<T>(rule_, [&](auto kind) {
      using Encoder = decltype(kind);
      if (!surveys()) {
        Extent<T> extent;
        extent.include(pieces);
        extent.template share<kLanes>();
        quantizer_ = Quantizer<T>(Encoder::narrowed(rule_), extent);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const uint4 codes = Encoder{quantizer_}.template wide<Factor>(pieces[i]);
        piece_at(i) = reinterpret_cast<const Piece&>(codes);
      }
    });
    __syncwarp();
    if constexpr (kTokens == 1) return {quantizer_.scale, quantizer_.scale};
    const auto scale_of = [&](int token) { return __shfl_sync(~0u, quantizer_.scale, token * kLanes); };
    return {scale_of(place_.lane % 4 * 2), scale_of(place_.lane % 4 * 2 + 1)};
  }

 private:
  using Piece = std::conditional_t<kTokens == 1, uint2, uint4>;
  static constexpr int kLanes = 32 / kTokens, kPieces = kRowBytes<T> / sizeof(Piece) / kLanes;

  __device__ bool surveys() const { return kTokens == 1 && rule_.scope == Scope::kToken; }

  const ActivationRule& rule_;
  Place place_;
  Extent<T>* extents_;
  int x_offset_;
  Quantizer<T> quantizer_;
};

// Act-order. The CTA keeps its rows whole, since scattered reads are several times as fast from shared memory as from
// L1, and what comes with a step is its columns' sources. Each row ends in zeros, for the columns that x lacks.
template <typename T, int kTokens>
class GatheredInput {
 public:
  using Factor = T;

  static int stage_bytes(int rows) { return kSourceBytes + rows * kRowBytes<T>; }
  static int own_bytes(const Problem& problem, int) { return std::min(problem.m, kTokens) * kept_bytes(problem); }

  __device__ GatheredInput(const Problem& problem, const RingShape& shape, uint8_t* shared, Place place)
      : problem_(problem), shape_(shape), place_(place), rows_(shared + place.warps * shape.warp_bytes) {}

  __device__ void begin() const {
    const int columns = problem_.x.columns;
#pragma unroll 1
    for (int column = threadIdx.x * 8; column <= columns; column += place_.warps * 32 * 8) {
#pragma unroll
      for (int row = 0; row < kTokens; ++row) {
        if (row < place_.rows)
          copy_async(kept_row(row) + 2 * column, row_of<T>(problem_.x, place_.first_token + row, column),
                     column < columns);
      }
    }
  }

  __device__ void settle() const {
    await_stage<kDenseStages>();
    __syncthreads();
  }

  __device__ void fetch(uint8_t* stage, unsigned step) const {
    const int column = step * kStepColumns + place_.lane * 4;
    if (column < problem_.order.columns) copy_async(sources_in(stage), problem_.order.sources + column);
    else *reinterpret_cast<uint4*>(sources_in(stage)) = {~0u, ~0u, ~0u, ~0u};
  }

  __device__ float2 prepare(uint8_t* stage) const {
    const uint4 sources = *reinterpret_cast<const uint4*>(sources_in(stage));
#pragma unroll
    for (int row = 0; row < kTokens; ++row) {
      if (row > 0 && row >= place_.rows) break;
      const auto value = [&](unsigned source) {
        return reinterpret_cast<const uint16_t*>(kept_row(row))[min(source, unsigned(problem_.x.columns))];
      };
      uint8_t* const target = stage + shape_.x_offset + x_position<T>(row, place_.lane / 2) + place_.lane % 2 * 8;
      *reinterpret_cast<ushort4*>(target) = {value(sources.x), value(sources.y), value(sources.z), value(sources.w)};
    }
    __syncwarp();
    return {1.0f, 1.0f};
  }

 private:
  static constexpr int kSourceBytes = kStepColumns * sizeof(int32_t);

  __host__ __device__ static int kept_bytes(const Problem& problem) { return problem.steps * kRowBytes<T> + 128; }
  __device__ uint8_t* kept_row(int row) const { return rows_ + row * kept_bytes(problem_); }
  __device__ uint8_t* sources_in(uint8_t* stage) const {
    return stage + shape_.stage_bytes - kSourceBytes + place_.lane * 16;
  }

  const Problem& problem_;
  const RingShape& shape_;
  Place place_;
  uint8_t* rows_;
};

}  // namespace qlinear::stream
