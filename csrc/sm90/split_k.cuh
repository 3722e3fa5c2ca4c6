// Adds up the sums of the CTAs of a cluster, each of which took a part of K.
//
// A tile's warps are dealt round-robin to the CTAs. A warp that falls to another CTA sends its sums straight into
// that one's shared memory, where its twin adds them in order of rank. So there is no workspace, no lock and no
// atomic, and the bits depend on neither the run nor the owner.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/tma.cuh"

namespace qlinear::hopper {

// Sent as they stand, sums would be tied to the same register banks as the partial sums that are scaled into them,
// which slows a main loop by a tenth.
__device__ inline float4 crossed(const float4& four) { return {four.y, four.x, four.w, four.z}; }

struct SplitK {
  Divisor splits;
  int rank;

  // What this CTA receives, if a lane has `fours` sets of four sums. Rank 0 receives the most.
  __host__ __device__ int inbox_bytes(int warps, int fours) const {
    return splits.div(warps - rank + splits - 1) * (splits - 1) * fours * 32 * sizeof(float4);
  }

  // Returns whether this warp now holds the totals.
  template <int kFours>
  __device__ bool reduce(float4 (&sums)[kFours], float4* inbox, Barrier& arrived, int warp, int lane) const {
    constexpr int kSlot = kFours * 32;
    int lap, owner;
    splits(lap, owner, warp);
    float4* slot = inbox + lap * (splits - 1) * kSlot + lane;
    if (owner != rank) {
      slot += (rank - (rank > owner)) * kSlot;
#pragma unroll
      for (int i = 0; i < kFours; ++i) send(crossed(sums[i]), slot + 32 * i, arrived, owner);
      return false;
    }

    arrived.wait(0);
#pragma unroll 1
    for (int peer = 1; peer < rank; ++peer, slot += kSlot) {  // the lower ranks first, in place
#pragma unroll(kFours < 4 ? kFours : 4)
      for (int i = 0; i < kFours; ++i) accumulate(slot[kSlot + 32 * i], slot[32 * i]);
    }
#pragma unroll 1
    for (int peer = max(rank, 1); peer < splits; ++peer, slot += kSlot) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) accumulate(sums[i], crossed(slot[32 * i]));
    }
    return true;
  }
};

}  // namespace qlinear::hopper
