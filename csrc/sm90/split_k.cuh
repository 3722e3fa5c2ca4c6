// Adds up the sums of the CTAs of a cluster, each of which took a part of K.
//
// A tile's pieces (one warp's sums for 8 tokens) are dealt round-robin to the CTAs. Every CTA sends the
// pieces that it does not own straight into the owner's shared memory, and the owner adds them in order of
// rank. So there is no workspace, no lock and no atomic, and the bits depend on neither the run nor the owner.
#pragma once

#include "common/epilogue.cuh"
#include "sm90/tma.cuh"

namespace qlinear::hopper {

struct SplitK {
  static constexpr int kPieceBytes = 32 * sizeof(float4);

  int splits;
  int rank;

  // What this CTA receives. Rank 0 receives the most.
  __host__ __device__ int inbox_bytes(int pieces) const {
    return (pieces - rank + splits - 1) / splits * (splits - 1) * kPieceBytes;
  }

  template <int kOctets, typename Store>
  __device__ void reduce(const float4 (&sums)[kOctets], float4* inbox, Barrier& arrived, int warp, int lane,
                         Store store) const {
    const int first_owner = warp * kOctets % splits;
    float4* const first_slot = inbox + warp * kOctets / splits * (splits - 1) * 32 + lane;
    const auto for_each_piece = [&](auto visit) {
      int owner = first_owner;
      float4* slot = first_slot;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        visit(octet, owner, slot);
        if (++owner == splits) owner = 0, slot += (splits - 1) * 32;
      }
    };

    for_each_piece([&](int octet, int owner, float4* slot) {
      if (owner != rank) send(sums[octet], slot + (rank - (rank > owner)) * 32, arrived, owner);
    });
    arrived.wait(0);
    for_each_piece([&](int octet, int owner, float4* slot) {
      if (owner != rank) return;
      float4 total = {};
#pragma unroll 1
      for (int peer = 0; peer < splits; ++peer) {
        float4 part = sums[octet];
        if (peer != rank) part = slot[(peer - (peer > rank)) * 32];
        accumulate(total, part);
      }
      store(octet, total);
    });
  }
};

}  // namespace qlinear::hopper
