// Adds up the sums of the parts of K: one for each CTA of a cluster, or two where a CTA has two teams of warps.
//
// A tile's warps are dealt round-robin to the parts. A warp that falls to another part sends its sums straight into
// that CTA's shared memory, where its twin adds them in order of rank. So there is no workspace, no lock and no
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
  int cta;  // in its cluster
  int teams, team;

  // CTA 0 receives the most. A lane has `fours` sets of four sums.
  __host__ __device__ int inbox_bytes(int warps, int fours) const {
    return owned_warps(warps) * (splits * teams - 1) * fours * 32 * sizeof(float4);
  }

  // Other CTAs' sums count as bytes, and the other team's lanes arrive.
  __device__ void set_up(Barrier& arrived, int warps, int fours) const {
    arrived.init(1 + owned_warps(warps) * (teams - 1) * 32);
    arrived.arrive_and_expect_tx(owned_warps(warps) * (splits - 1) * teams * fours * 32 * sizeof(float4));
  }

  // Returns whether this warp now holds the totals.
  template <int kFours>
  __device__ bool reduce(float4 (&sums)[kFours], float4* inbox, Barrier& arrived, int warp, int lane) const {
    constexpr int kSlot = kFours * 32;
    int lap, owning_cta;
    splits(lap, owning_cta, warp >> (teams - 1));
    const int owning_team = warp & (teams - 1), parts = splits * teams;
    const int rank = cta * teams + team, owner = owning_cta * teams + owning_team;
    float4* slot = inbox + (lap * teams + owning_team) * (parts - 1) * kSlot + lane;
    if (owner != rank) {
      slot += (rank - (rank > owner)) * kSlot;
      if (teams > 1 && owning_cta == cta) {
#pragma unroll
        for (int i = 0; i < kFours; ++i) slot[32 * i] = crossed(sums[i]);
        arrived.arrive();
      } else {
#pragma unroll
        for (int i = 0; i < kFours; ++i) send(crossed(sums[i]), slot + 32 * i, arrived, owning_cta);
      }
      return false;
    }

    arrived.wait(0);
#pragma unroll 1
    for (int peer = 1; peer < rank; ++peer, slot += kSlot) {  // the lower ranks first, in place
#pragma unroll(kFours < 4 ? kFours : 4)
      for (int i = 0; i < kFours; ++i) accumulate(slot[kSlot + 32 * i], slot[32 * i]);
    }
#pragma unroll 1
    for (int peer = max(rank, 1); peer < parts; ++peer, slot += kSlot) {
#pragma unroll
      for (int i = 0; i < kFours; ++i) accumulate(sums[i], crossed(slot[32 * i]));
    }
    return true;
  }

 private:
  __host__ __device__ int owned_warps(int warps) const {
    return splits.div((warps >> (teams - 1)) - cta + splits - 1) * teams;
  }
};

}  // namespace qlinear::hopper
