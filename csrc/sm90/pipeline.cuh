// What the Hopper kernels share: a ring of stages that two producer warps fill and the consumer warps drain.
//
// One producer fetches weights, and starts before the previous kernel has finished; the other fetches x.
// CTAs are persistent, unless one tile's K is split: among a cluster of them, or between two teams of consumers that
// take a CTA's steps in turn, since a lone warpgroup mostly waits. A kernel is this skeleton and a Body:
//
//   kMaxWarps, kFours                    its size; kFours counts a lane's sums in fours
//   kShare, kProducerRegisters           its share of the SM's registers, and what its producers keep of that
//   kGranule                             if not 0, it multiplies only a tile's real tokens, in runs of this many
//   kArrivals                            how often its producers arrive on a stage
//   kScratchBytes                        shared memory for each consumer warp's epilogue
//   Outbox, kHasOutbox                   what can take that memory's place, if the Body has a share; see outbox.cuh
//   produce_weights(cta, boxes)          run by one whole warp
//   produce_activations(cta, boxes)      run by another
//   consume(cta, warp, lane)             the main loop and the epilogue
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "common/tiles.cuh"
#include "sm90/mma.cuh"
#include "sm90/outbox.cuh"
#include "sm90/split_k.cuh"

namespace qlinear::hopper {

constexpr int kMaxStages = 16;
constexpr int kQuantizerRoom = 4800;  // bytes of shared memory, for four CTAs of the next layer's quantizer

struct Barriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  Barrier sums_arrived;
};

// When the next kernel may start.
enum class Release : uint8_t { kAtStart, kAfterLoads, kAtEnd };

// Shared memory is [stages | the warps' scratch, or the outbox | split-K inbox | Barriers].
struct Schedule {
  TileOrder tiles;
  int warps;  // of a team
  Divisor splits;
  int teams;
  int workers;  // CTAs, or clusters if K is split
  int stages;
  int stage_bytes;
  int inbox_offset, barriers_offset;
  Release release;
  bool uses_outbox;
  int first_tile;
  FirstSteps first_steps;
};

struct Inputs {
  Boxes x;
  Boxes weight;   // only for plain weights
  CUtensorMap y;  // only with an outbox
};

// One CTA's share of the work and of shared memory.
struct Context {
  const Problem& problem;
  const Schedule& schedule;
  uint8_t* shared;
  Barriers& barriers;
  int first_tile, rank;
  int first_step, steps;
  int teams, team;  // a consumer's

  __device__ bool splits_k() const { return schedule.splits != 1 || teams != 1; }
  __device__ SplitK split_k() const { return {schedule.splits, rank, teams, team}; }
  // A consumer's way round the ring. With two teams, each has every other stage.
  __device__ RingCursor first_stage() const { return {team}; }
  __device__ void advance(RingCursor& cursor) const { cursor.advance(schedule.stages, teams, team); }
  __device__ int own_steps() const { return (steps + teams - 1 - team) >> (teams - 1); }
  __device__ uint8_t* stage(RingCursor cursor) const { return shared + cursor.stage * schedule.stage_bytes; }
  __device__ uint8_t* scratch() const { return shared + schedule.stages * schedule.stage_bytes; }
  __device__ uint64_t descriptor(RingCursor cursor, int offset = 0) const {
    return describe_tile(shared, unsigned(cursor.stage) * (schedule.stage_bytes / 16u) + offset / 16u);
  }
  __device__ void await(RingCursor cursor) const { barriers.full[cursor.stage].wait(cursor.phase); }
  // Lets a wait that will succeed hide behind other work.
  __device__ bool is_ready(RingCursor cursor) const { return barriers.full[cursor.stage].test_wait(cursor.phase); }
  __device__ void release(int stage) const { barriers.empty[stage].arrive(); }
  __device__ CacheHint weight_hint() const {
    return schedule.tiles.weights_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  }

  // Calls loader_for(tile)(step, stage, barrier) for every step of this CTA, as stages come free.
  // Unless the data is constant, it waits for the previous kernel, as late as it can.
  template <typename LoaderFor>
  __device__ void produce(bool constant, LoaderFor loader_for) const {
    RingCursor cursor;
    for (int index = first_tile; index < schedule.tiles.count(); index += schedule.workers) {
      schedule.tiles.prefetch(index + schedule.workers);
      auto load = loader_for(schedule.tiles[index]);
      if (!constant) await_previous_kernel();
#pragma unroll 1
      for (int step = first_step; step < first_step + steps; ++step, cursor.advance(schedule.stages)) {
        barriers.empty[cursor.stage].wait(cursor.phase ^ 1);
        load(step, stage(cursor), barriers.full[cursor.stage]);
      }
    }
  }

  template <typename Outbox>
  __device__ void send_tiles(const CUtensorMap& y) const {
    if (cute::elect_one_sync()) cute::prefetch_tma_descriptor(&y);
    for (int index = first_tile; index < schedule.tiles.count(); index += schedule.workers)
      Outbox::send(scratch(), y, schedule.tiles[index], Outbox::box_tokens(problem),
                   index + schedule.workers >= schedule.tiles.count());
  }

  // Adds up the parts' sums, if K is split. Returns whether this warp is the one to store them.
  template <typename Sums>
  __device__ bool reduce(Sums& sums, int warp, int lane) const {
    if (!splits_k()) return true;
    auto& fours = reinterpret_cast<float4(&)[sizeof(Sums) / sizeof(float4)]>(sums);
    float4* const inbox = reinterpret_cast<float4*>(shared + schedule.inbox_offset);
    return split_k().reduce(fours, inbox, barriers.sums_arrived, warp, lane);
  }
};

// A Body with large tiles starts with a set share of the SM's registers, and moves most of the producers' to its two
// consumer warpgroups. Three quarters leave room for the CTAs of a quantizer.
enum Share { kAsNeeded = 0, kThreeQuarters = 128, kWhole = 168 };  // registers for each thread at the start

// Wider tiles take all of their warps, and have no registers to tell teams apart.
template <typename Body>
constexpr bool kMayHaveTeams = Body::kFours <= 16;

// Only a whole warpgroup can give up registers.
template <typename Body>
constexpr int kProducerWarps = Body::kShare == kAsNeeded ? 2 : 4;
template <typename Body>
constexpr int kBoundWarps = Body::kShare == kThreeQuarters ? 16 : Body::kMaxWarps + kProducerWarps<Body>;
template <typename Body>
constexpr unsigned kConsumerRegisters = (3 * Body::kShare - Body::kProducerRegisters) / 16 * 8;

template <typename Body>
__global__ void __launch_bounds__(kBoundWarps<Body> * 32, 1)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
           const __grid_constant__ Inputs inputs) {
#if defined(CUTE_ARCH_MMA_SM90A_ENABLED)
  const int worker = cute::cluster_id_in_grid().x, rank = cute::block_rank_in_cluster();
  schedule.first_steps.prefetch(worker, rank);
  uint8_t* const shared = shared_memory();
  if (schedule.release == Release::kAtStart) release_next_kernel();
  if (worker >= schedule.workers) return hold_place();
  const int lane = threadIdx.x % 32, warp = kept_uniform(threadIdx.x / 32);
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + schedule.barriers_offset);
  const int first_step = schedule.splits.div(problem.steps * rank);
  const int steps = schedule.splits.div(problem.steps * (rank + 1)) - first_step;
  const int teams = kMayHaveTeams<Body> ? schedule.teams : 1, consumers = teams * schedule.warps;
  const int team = teams > 1 && warp >= schedule.warps;
  const Context cta{problem, schedule,   shared, barriers, schedule.first_tile + worker,
                    rank,    first_step, steps,  teams,    team};

  // Barriers are set up one lane at a time, at 30 ns each, so five warps share them.
  if (cute::elect_one_sync()) {
    if (warp < 4) {
#pragma unroll
      for (int i = 0; i < kMaxStages / 4; ++i) {
        barriers.full[4 * i + warp].init(Body::kArrivals);
        // Every lane arrives: that is no slower, and racecheck can follow it.
        barriers.empty[4 * i + warp].init(schedule.warps * 32);
      }
    } else if (warp == 4) {
      cta.split_k().set_up(barriers.sums_arrived, schedule.warps, Body::kFours);
    } else if (warp == 5) {
      const Tile tile = schedule.tiles.is_routed() ? Tile{} : schedule.tiles.dense(cta.first_tile);
      if (problem.plain.data != nullptr)
        cute::prefetch_tma_descriptor(inputs.weight.map_at(tile.strip * kStripChannels));
      cute::prefetch_tma_descriptor(inputs.x.map_at(tile.token));
    }
  }
  cutlass::arch::fence_barrier_init();
  // The peers' barriers must exist before sums are sent. Producers send none, but racecheck hangs unless they wait too.
  if (schedule.splits > 1) cute::cluster_arrive_relaxed();
  __syncthreads();
  if (schedule.splits > 1) cute::cluster_wait();
  if (schedule.tiles.is_routed() && !schedule.tiles.await_list(worker)) return;

  if (warp >= consumers) {
    if constexpr (Body::kShare != kAsNeeded) cutlass::arch::warpgroup_reg_dealloc<Body::kProducerRegisters>();
    if (warp == consumers) {
      Body::produce_weights(cta, inputs.weight);
    } else if (warp == consumers + 1) {
      Body::produce_activations(cta, inputs.x);
      // A kWhole Body never releases here; saying so keeps the test out of its code.
      if (Body::kShare != kWhole && schedule.release == Release::kAfterLoads) {
        __syncwarp();
        release_next_kernel();
      }
    } else if (Body::kHasOutbox && schedule.uses_outbox && warp == consumers + 2) {
      cta.send_tiles<typename Body::Outbox>(inputs.y);
    }
  } else {
    if constexpr (Body::kShare != kAsNeeded) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters<Body>>();
    Body::consume(cta, warp - team * schedule.warps, lane);
  }
#endif
}

// After a layer that quantizes, the next probably starts with a quantizer too. Where its CTAs do not fit beside ours,
// they pile up on the few SMs that come free first, so a kernel with no registers to spare holds it back. With no more
// tokens than SMs, a cluster is also faster for holding it back a little.
template <typename Body>
Release release_for_quantizer(const Launch& launch, bool many_tokens) {
  constexpr bool kThreeWarpgroups = Body::kMaxWarps == 12;
  const bool can_fill_sm = Body::kShare == kWhole || (kThreeWarpgroups && many_tokens);
  if (can_fill_sm && launch.teams * launch.warps == Body::kMaxWarps) return Release::kAtEnd;
  if (launch.splits == 1 || many_tokens) return Release::kAtStart;
  return Body::kShare == kWhole ? Release::kAtEnd : Release::kAfterLoads;
}

// Of the tiles from `first_tile` on.
template <typename Body>
void launch_tiles(const Problem& problem, const Launch& launch, const TileOrder& tiles, int first_tile,
                  int stage_bytes) {
  const DeviceTraits& traits = launch.traits;
  require(traits.hopper, "the wgmma kernels need a Hopper GPU and the sm_90a build");
  const int consumers = launch.teams * launch.warps, parts = launch.teams * launch.splits;
  require(launch.warps % 4 == 0 && consumers <= Body::kMaxWarps && launch.teams <= 1 + kMayHaveTeams<Body> &&
              launch.splits <= kMaxSplits && parts <= problem.steps,
          "bad launch of a wgmma kernel");

  require(!tiles.is_routed() || problem.routed.granule == (Body::kGranule ? Body::kGranule : tiles.tile_tokens),
          "the tiles were routed for another kernel");

  Schedule schedule{tiles, launch.warps, Divisor(launch.splits), launch.teams};
  schedule.first_tile = first_tile;
  if (first_tile == 0) schedule.first_steps = FirstSteps(problem, tiles.tile_strips, tiles.tile_tokens, launch.splits);
  // As few CTAs as finish in the same number of rounds.
  const int count = tiles.most() - first_tile;
  schedule.workers = parts > 1 ? count : ceil_div(count, ceil_div(count, traits.sm_count));
  if (tiles.is_routed() && parts == 1) schedule.workers = std::min(tiles.most(), traits.sm_count * launch.residents);
  schedule.stage_bytes = round_up(stage_bytes, 8 * kSwizzleBytes);
  schedule.uses_outbox = Body::kHasOutbox && problem.n % 8 == 0 && parts == 1 && launch.warps == kOutboxWarps;
  const int scratch_bytes = schedule.uses_outbox ? Body::Outbox::kBytes : launch.warps * Body::kScratchBytes;
  const int inbox_bytes = SplitK{schedule.splits, 0, launch.teams, 0}.inbox_bytes(launch.warps, Body::kFours);
  const bool quantizes = problem.rule.type != DType::kNone;
  const int room = quantizes && launch.residents == 1 ? kQuantizerRoom : 0;
  schedule.release = quantizes ? release_for_quantizer<Body>(launch, problem.m > traits.sm_count) : Release::kAtStart;
  if (tiles.is_routed()) schedule.release = tiles.awaits_list ? Release::kAtEnd : Release::kAtStart;  // see await_list
  const int ring_bytes =
      traits.shared_budget(launch.residents) - room - scratch_bytes - inbox_bytes - int(sizeof(Barriers));
  schedule.stages =
      std::clamp(ring_bytes / schedule.stage_bytes / launch.teams, 2, kMaxStages / launch.teams) * launch.teams;
  schedule.inbox_offset = schedule.stages * schedule.stage_bytes + scratch_bytes;
  schedule.barriers_offset = schedule.inbox_offset + inbox_bytes;
  const Grid grid{schedule.workers * launch.splits, (consumers + kProducerWarps<Body>)*32,
                  schedule.barriers_offset + int(sizeof(Barriers)), launch.splits};
  if (launch.rehearsal) return launch.rehearsal->record(schedule.stages, grid.shared_bytes);

  Inputs inputs{Boxes(problem.x, tiles.is_routed() ? problem.routed.granule : tiles.tile_tokens, launch.device)};
  if (problem.plain.data != nullptr)
    inputs.weight = Boxes(problem.plain, tiles.tile_strips * kStripChannels, launch.device);
  if (tiles.is_routed()) inputs.x.never_cut(), inputs.weight.never_cut();
  if (schedule.uses_outbox) inputs.y = Body::Outbox::describe(problem, launch.device);
  // With over half its warps, whether a second CTA's registers fit is an accident of the build.
  const int residents = 2 * consumers > Body::kMaxWarps ? 1 : launch.residents;
  launch_kernel<kernel<Body>>(spread_evenly(grid, residents, traits), launch.device, launch.stream, problem, schedule,
                              inputs);
}

// A last wave that would leave most SMs idle can have a launch of its own, whose clusters split K.
template <typename Body>
void launch_pipeline(const Problem& problem, const Launch& launch, const TileOrder& tiles, int stage_bytes) {
  const int splits = launch.last_wave_splits, last_wave = tiles.most() % launch.traits.sm_count;
  require(splits == 1 || (splits <= kMaxSplits && launch.splits * launch.teams == 1 && !tiles.is_routed()),
          "bad launch of a wgmma kernel");
  if (splits == 1 || last_wave == 0 || last_wave == tiles.most() || last_wave > launch.traits.clusters[splits - 1])
    return launch_tiles<Body>(problem, launch, tiles, 0, stage_bytes);

  TileOrder whole_waves = tiles;
  whole_waves.end -= last_wave;
  launch_tiles<Body>(problem, launch, whole_waves, 0, stage_bytes);
  Launch split = launch;
  split.splits = splits;
  launch_tiles<Body>(problem, split, tiles, whole_waves.end, stage_bytes);
}

}  // namespace qlinear::hopper
