// What the Hopper kernels share: a ring of stages that two producer warps fill and the consumer warps drain.
//
// One producer fetches weights, and starts before the previous kernel has finished; the other fetches x.
// CTAs are persistent, unless a cluster of them splits one tile's K. A kernel is this skeleton and a Body:
//
//   kMaxWarps, kWide, kSplits, kOctets   its size; kOctets counts a lane's sums in fours
//   kArrivals, kProducerRegisters        how often its producers arrive on a stage, and what they keep if it is wide
//   kScratchBytes                        shared memory for each consumer warp's epilogue
//   produce_weights(cta, boxes)          run by one whole warp
//   produce_activations(cta, boxes)      run by another, once the previous kernel has finished
//   consume(cta, warp, lane)             the main loop and the epilogue
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "common/tiles.cuh"
#include "sm90/mma.cuh"
#include "sm90/split_k.cuh"

namespace qlinear::hopper {

constexpr int kMaxStages = 16;

struct Barriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  Barrier sums_arrived;
};

// Shared memory is [stages | split-K inbox, or the warps' scratch | Barriers].
struct Schedule {
  TileOrder tiles;
  int warps;
  int splits;
  int workers;  // CTAs, or clusters if K is split
  int stages;
  int stage_bytes;
  int barriers_offset;
};

struct Inputs {
  Boxes x;
  Boxes weight;  // only for plain weights
};

// One CTA's share of the work and of shared memory.
struct Context {
  const Problem& problem;
  const Schedule& schedule;
  uint8_t* shared;
  Barriers& barriers;
  int first_tile, rank;
  int first_step, end_step;

  __device__ uint8_t* stage(RingCursor cursor) const { return shared + cursor.stage * schedule.stage_bytes; }
  __device__ uint8_t* scratch() const { return shared + schedule.stages * schedule.stage_bytes; }
  __device__ uint64_t descriptor(RingCursor cursor, int offset = 0) const {
    return describe_tile(shared, unsigned(cursor.stage) * (schedule.stage_bytes / 16u) + offset / 16u);
  }
  __device__ void await(RingCursor cursor) const { barriers.full[cursor.stage].wait(cursor.phase); }
  __device__ void release(int stage) const { barriers.empty[stage].arrive(); }
  __device__ CacheHint weight_hint() const {
    return schedule.tiles.weights_read_once() ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  }

  // Calls loader_for(tile)(step, stage, barrier) for every step of this CTA, as stages come free.
  template <typename LoaderFor>
  __device__ void produce(LoaderFor loader_for) const {
    RingCursor cursor;
    for (int index = first_tile; index < schedule.tiles.count(); index += schedule.workers) {
      const auto load = loader_for(schedule.tiles[index]);
#pragma unroll 1
      for (int step = first_step; step < end_step; ++step, cursor.advance(schedule.stages)) {
        barriers.empty[cursor.stage].wait(cursor.phase ^ 1);
        load(step, stage(cursor), barriers.full[cursor.stage]);
      }
    }
  }

  // Adds up the cluster's sums, and calls store(octet, total) for those that fall to this CTA.
  template <int kOctets, typename Store>
  __device__ void reduce(const float4 (&sums)[kOctets], int warp, int lane, Store store) const {
    cute::cluster_wait();  // the peers' barriers exist
    float4* const inbox = reinterpret_cast<float4*>(scratch());
    SplitK{schedule.splits, rank}.reduce(sums, inbox, barriers.sums_arrived, warp, lane, store);
  }
};

// A wide Body needs the producers' registers, and only a whole warpgroup can give those up.
template <typename Body>
constexpr int kProducerWarps = Body::kWide ? 4 : 2;

template <typename Body>
__global__ void __launch_bounds__((Body::kMaxWarps + kProducerWarps<Body>)*32, 1)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
           const __grid_constant__ Inputs inputs) {
#if defined(CUTE_ARCH_MMA_SM90A_ENABLED)
  uint8_t* const shared = shared_memory();
  release_next_kernel();
  const int worker = cute::cluster_id_in_grid().x, rank = cute::block_rank_in_cluster();
  if (worker >= schedule.workers) return hold_place();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + schedule.barriers_offset);
  const int first_step = problem.steps * rank / schedule.splits,
            end_step = problem.steps * (rank + 1) / schedule.splits;
  const Context cta{problem, schedule, shared, barriers, worker, rank, first_step, end_step};

  if (threadIdx.x < schedule.stages) {
    barriers.full[threadIdx.x].init(Body::kArrivals);
    // Every lane arrives: that is no slower, and racecheck can follow it.
    barriers.empty[threadIdx.x].init(schedule.warps * 32);
  }
  if (threadIdx.x == 0) {
    barriers.sums_arrived.init(1);
    barriers.sums_arrived.arrive_and_expect_tx(
        SplitK{schedule.splits, rank}.inbox_bytes(schedule.warps * Body::kOctets));
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (schedule.splits > 1) cute::cluster_arrive_relaxed();

  if (warp >= schedule.warps) {
    if constexpr (Body::kWide) cutlass::arch::warpgroup_reg_dealloc<Body::kProducerRegisters>();
    if (warp == schedule.warps) {
      if (!problem.weight_is_constant) await_previous_kernel();
      Body::produce_weights(cta, inputs.weight);
    } else if (warp == schedule.warps + 1) {
      if (lane == 0) cute::prefetch_tma_descriptor(inputs.x.map_at(schedule.tiles[worker].token));
      await_previous_kernel();
      Body::produce_activations(cta, inputs.x);
    }
  } else {
    if constexpr (Body::kWide) cutlass::arch::warpgroup_reg_alloc<252 - Body::kProducerRegisters / 2>();
    Body::consume(cta, warp, lane);
  }
#endif
}

template <typename Body>
void launch_pipeline(const Problem& problem, const Launch& launch, const TileOrder& tiles, int stage_bytes) {
  const DeviceTraits& traits = device_traits(launch.device);
  require(traits.hopper, "the wgmma kernels need a Hopper GPU and the sm_90a build");
  require(launch.warps % 4 == 0 && launch.warps <= Body::kMaxWarps &&
              launch.splits <= (Body::kSplits ? std::min(problem.steps, kMaxSplits) : 1),
          "bad launch of a wgmma kernel");

  Schedule schedule{tiles, launch.warps, launch.splits};
  // As few CTAs as finish in the same number of rounds.
  schedule.workers =
      launch.splits > 1 ? tiles.count() : ceil_div(tiles.count(), ceil_div(tiles.count(), traits.sm_count));
  schedule.stage_bytes = round_up(stage_bytes, 8 * kSwizzleBytes);
  const int scratch_bytes =
      SplitK{launch.splits, 0}.inbox_bytes(launch.warps * Body::kOctets) + launch.warps * Body::kScratchBytes;
  const int ring_bytes = traits.shared_budget(launch.residents) - scratch_bytes - int(sizeof(Barriers));
  schedule.stages = std::clamp(ring_bytes / schedule.stage_bytes, 2, kMaxStages);
  schedule.barriers_offset = schedule.stages * schedule.stage_bytes + scratch_bytes;

  Inputs inputs{Boxes(problem.x, tiles.tile_tokens, launch.device)};
  if (problem.plain.data != nullptr)
    inputs.weight = Boxes(problem.plain, tiles.tile_strips * kStripChannels, launch.device);
  const Grid grid{schedule.workers * launch.splits, (launch.warps + kProducerWarps<Body>)*32,
                  schedule.barriers_offset + int(sizeof(Barriers)), launch.splits};
  launch_kernel<kernel<Body>>(spread_evenly(grid, launch), launch.device, launch.stream, problem, schedule, inputs);
}

}  // namespace qlinear::hopper
