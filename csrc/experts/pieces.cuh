// How the steps read and write rows.
#pragma once

#include "common/activations.cuh"
#include "experts/steps.h"

namespace qlinear {

constexpr int kPieceColumns = 8;
constexpr int kTeamLanes = kStepColumns / (2 * kPieceColumns);  // which write one step of a row

// A read before await_previous_kernel must pass by L1, which may hold older data.
template <bool kIsEarly = false>
__device__ inline int expert_of(const Routing& routing, int pair) {
  const auto at = [&](auto* all) { return kIsEarly ? __ldcg(all + pair) : all[pair]; };
  const int64_t index = routing.index_is_wide ? at(static_cast<const int64_t*>(routing.index))
                                              : at(static_cast<const int32_t*>(routing.index));
  return index >= 0 && index < routing.experts ? index : -1;
}

// The first multiplication lets no kernel start before `spread` has finished, so later ones need not wait for this.
__device__ inline int early_row_of(const Routing& routing, int pair) { return __ldcg(routing.rows + pair); }

__device__ inline float read(Floats floats, int64_t at) {
  if (floats.type == DType::kFloat32) return static_cast<const float*>(floats.data)[at];
  if (floats.type == DType::kFloat16) return static_cast<const fp16*>(floats.data)[at];
  return static_cast<const bf16*>(floats.data)[at];
}

// Which columns of a row a piece takes. Those that the row lacks read as zeros.
struct Columns {
  int first, in_row;
  const int* order;  // if set, `first` is a place in this
  int in_order;

  __device__ bool is_plain() const { return order == nullptr && first + kPieceColumns <= in_row; }
  __device__ int operator[](int i) const {
    if (order != nullptr) return first + i < in_order ? order[first + i] : -1;
    return first + i < in_row ? first + i : -1;
  }
};

template <typename T>
struct Piece {
  float values[kPieceColumns] = {};

  Piece() = default;
  __device__ explicit Piece(const uint4& bits) {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kPieceColumns / 2; ++i) {
      const float2 pair = widen(as_pair<T>(words[i]));
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  }

  // From the row that begins at `start`.
  __device__ static Piece load(Floats floats, int64_t start, Columns columns) {
    const T* const own = static_cast<const T*>(floats.data) + start + columns.first;
    if (floats.type == kDTypeOf<T> && columns.is_plain() && reinterpret_cast<uintptr_t>(own) % 16 == 0)
      return Piece(*reinterpret_cast<const uint4*>(own));
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) piece.values[i] = columns[i] < 0 ? 0.0f : read(floats, start + columns[i]);
    return piece;
  }

  __device__ void add(const Piece& other, float factor = 1.0f) {
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) values[i] = fmaf(other.values[i], factor, values[i]);
  }

  __device__ uint4 rounded() const {
    const auto word = [&](int i) { return as_bits(round_pair<T>(values[i], values[i + 1])); };
    return {word(0), word(2), word(4), word(6)};
  }
};

// A lane's two pieces of one step of a Target's row. They lie so that a team's stores fill whole sectors.
template <typename T>
class TeamWriter {
 public:
  __device__ TeamWriter(const Target& out, int step) : out_(out), step_(step) {}

  __device__ int column(int piece) const {
    const int lane = threadIdx.x % kTeamLanes;
    return step_ * kStepColumns + (quantizes() ? 2 * lane + piece : lane + piece * kTeamLanes) * kPieceColumns;
  }

  __device__ Columns columns(int piece, int in_row, int expert) const {
    return {column(piece), in_row, out_.order ? out_.order + expert * out_.order_stride : nullptr, out_.order_stride};
  }

  // The whole team must call this.
  __device__ void hold(const uint4& first, const uint4& second) {
    pieces_[0] = first, pieces_[1] = second;
    if (!quantizes()) return;
    Extent<T> extent;
    extent.include(pieces_);
    extent.template share<kTeamLanes>(0xffu << (threadIdx.x % 32 / kTeamLanes * kTeamLanes));
    const ActivationRule rule{out_.code_type, Scope::kGroup};
    const Quantizer<T> quantizer(rule, extent);
    with_encoder<T>(rule, [&](auto kind) {
      const decltype(kind) encoder{quantizer};
      const uint2 near = encoder.bytes(first), far = encoder.bytes(second);
      pieces_[0] = {near.x, near.y, far.x, far.y};
    });
    scale_ = quantizer.scale;
  }

  __device__ void store(int row, int expert) const {
    const int64_t start = int64_t(row) * out_.steps * kStepColumns;
    if (quantizes()) {
      *reinterpret_cast<uint4*>(static_cast<uint8_t*>(out_.data) + start + column(0)) = pieces_[0];
      if (threadIdx.x % kTeamLanes == 0) out_.group_scales[int64_t(step_) * out_.rows + row] = scale_;
      return;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) *reinterpret_cast<uint4*>(static_cast<T*>(out_.data) + start + column(i)) = pieces_[i];
    if (out_.owners != nullptr && column(0) == 0) out_.owners[row] = expert;
  }

 private:
  __device__ bool quantizes() const { return out_.group_scales != nullptr; }

  const Target& out_;
  int step_;
  uint4 pieces_[2];
  float scale_;
};

}  // namespace qlinear
