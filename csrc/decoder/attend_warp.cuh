// One warp's share of attention: up to 8 query heads against tiles of 16 slots, straight from global memory.
//
// With g = lane / 4 and t = lane % 4, the scores Q K' leave head g and slots 2t, 2t + 1 of each octet in a lane. That
// is already the B fragment of the transposed product V' P'. Neither product cares in which order it takes the
// columns, so a lane reads whole 16-byte pieces.
#pragma once

#include "common/codes.cuh"
#include "common/mma.cuh"
#include "decoder/rows.cuh"

namespace qlinear {

constexpr int kTileSlots = 16;
constexpr int kCtaHeads = 8;
constexpr float kLog2E = 1.44269504f;
constexpr float kLowestPeak = -1e30f;  // finite, so that no difference from it is NaN

// A softmax so far: the largest score, in units of log 2, and the sum of the weights relative to it.
struct alignas(16) Weighting {
  float peak, total;
};

__device__ inline float two_to_the(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

template <typename T, int kColumns>
class WarpAttention {
 public:
  // `head` is the lane's query head, and `shared` the head of keys and values. The first `stored` slots are in memory,
  // and the first `end` count.
  __device__ WarpAttention(const AttendJob& job, RowIndex head, RowIndex shared, int stored, int end, int lane)
      : job_(job),
        mask_(head.in<uint16_t>(job.mask)),
        shared_(shared),
        stored_(stored),
        end_(end),
        g_(lane / 4),
        t_(lane % 4) {}

  __device__ void fetch_keys(int first) {
#pragma unroll
    for (int octet = 0; octet < 2; ++octet)
      load<4>(keys_[octet], job_.keys, first + 8 * octet + g_, t_, job_.key_columns);
    constexpr uint16_t kMinusInfinity = kIsBf16<T> ? 0xff80 : 0xfc00;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      biases_[i] = slot_of(first, i) < end_ ? __ldcg(mask_ + slot_of(first, i)) : kMinusInfinity;
  }

  __device__ void fetch_values(int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) load<8>(values_[i], job_.values, slot_of(first, i), g_, job_.value_columns);
  }

  // If the fetched tile has the slot that is not in memory yet.
  __device__ void insert_new(const uint4* key, const uint4* value, int first) {
    if (stored_ == end_ || stored_ - first >= kTileSlots) return;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
#pragma unroll
      for (int i = 0; i < kKeyPieces; ++i) {
        if (first + 8 * octet + g_ == stored_) keys_[octet][i] = key[t_ + 4 * i];
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < kValuePieces; ++j) {
        if (slot_of(first, i) == stored_) values_[i][j] = value[g_ + 8 * j];
      }
    }
  }

  // Turns the fetched keys into weights.
  __device__ void weigh(const uint4* query) {
    float4 products[2] = {};
#pragma unroll
    for (int i = 0; i < kKeyPieces; ++i) {
      const uint4 piece = query[t_ + 4 * i];
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        warp_mma<T>(products[octet], {piece.x, 0, piece.y, 0}, keys_[octet][i].x, keys_[octet][i].y);
        warp_mma<T>(products[octet], {piece.z, 0, piece.w, 0}, keys_[octet][i].z, keys_[octet][i].w);
      }
    }
    float scores[] = {products[0].x, products[0].y, products[1].x, products[1].y}, peak = weighting_.peak;
    if (job_.cap > 0) {
      const float slope = __fdividef(2 * kLog2E * job_.scale, job_.cap);
      for (float& score : scores) score = 1 - __fdividef(2.0f, two_to_the(slope * score) + 1);  // tanh
    }
    const float factor = kLog2E * (job_.cap > 0 ? job_.cap : job_.scale);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      peak = fmaxf(peak, scores[i] = fmaf(scores[i], factor, kLog2E * widen(as_pair<T>(biases_[i])).x));
    for (int lanes : {1, 2}) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, lanes));
    decay_ = two_to_the(weighting_.peak - peak);
    for (float& score : scores) score = two_to_the(score - peak);
    weighting_ = {peak, weighting_.total * decay_ + (scores[0] + scores[1]) + (scores[2] + scores[3])};
    for (int i : {0, 1}) weights_[i] = as_bits(round_pair<T>(scores[2 * i], scores[2 * i + 1]));
  }

  __device__ void add_values() {
    const float2 decays = {__shfl_sync(~0u, decay_, 8 * t_), __shfl_sync(~0u, decay_, 8 * t_ + 4)};
#pragma unroll
    for (int j = 0; j < kValuePieces; ++j) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const auto of = [&](int i) { return (&values_[i][j].x)[word]; };
        const Fragment a = {permute_bytes(of(0), of(1), 0x5410), permute_bytes(of(0), of(1), 0x7632),
                            permute_bytes(of(2), of(3), 0x5410), permute_bytes(of(2), of(3), 0x7632)};
        float4& sums = sums_[j][word];
        sums = {sums.x * decays.x, sums.y * decays.y, sums.z * decays.x, sums.w * decays.y};
        warp_mma<T>(sums, a, weights_[0], weights_[1]);
      }
    }
  }

  // Into [heads][kColumns] and [heads].
  __device__ void report(float* sums, Weighting* weightings, int heads) {
    for (int lanes : {1, 2}) weighting_.total += __shfl_xor_sync(~0u, weighting_.total, lanes);
    if (t_ == 0 && g_ < heads) weightings[g_] = weighting_;
#pragma unroll
    for (int j = 0; j < kValuePieces; ++j) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        auto* const out = reinterpret_cast<float4*>(sums + 2 * t_ * kColumns + (g_ + 8 * j) * kPieceColumns) + half;
        const float4 near = sums_[j][2 * half], far = sums_[j][2 * half + 1];
        if (2 * t_ < heads) out[0] = {near.x, near.z, far.x, far.z};
        if (2 * t_ + 1 < heads) out[kColumns / 4] = {near.y, near.w, far.y, far.w};
      }
    }
  }

 private:
  static constexpr int kKeyPieces = kColumns / 32, kValuePieces = kColumns / 64;  // of a row, in a lane

  __device__ int slot_of(int first, int i) const { return first + 2 * t_ + i % 2 + i / 2 * 8; }

  // What a row lacks reads as zeros, and so does a later slot, since a weight of zero would not hide a stale NaN.
  template <int kLanes, int kPieces>
  __device__ void load(uint4 (&pieces)[kPieces], const Rows& rows, int slot, int first, int columns) const {
    const uint4* const row = RowIndex{shared_.outer, shared_.middle, slot}.pieces(rows) + first;
    const int left = slot < stored_ ? columns / kPieceColumns - first : 0;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = kLanes * i < left ? __ldcg(row + kLanes * i) : uint4{};
  }

  const AttendJob& job_;
  const uint16_t* mask_;
  RowIndex shared_;
  int stored_, end_, g_, t_;
  uint4 keys_[2][kKeyPieces], values_[4][kValuePieces];
  uint32_t biases_[4], weights_[2];  // the first stay raw, since converting them at once would stall on their loads
  float decay_;
  Weighting weighting_ = {kLowestPeak, 0.0f};
  float4 sums_[kValuePieces][4] = {};  // heads 2t and 2t + 1, for the two columns of each word
};

}  // namespace qlinear
