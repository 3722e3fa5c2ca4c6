// The Hopper kernel: TMA and wgmma, with the weights as the A operand (swap-AB), so that they are
// dequantized in registers and tokens pad to 8 rather than 64.
//
// Every consumer warp owns one strip of channels, for all the tokens of the tile. Two producer warps keep
// a ring of stages full: one with weights, which it starts on before the previous kernel has finished, and
// one with x. CTAs are persistent, unless a cluster of them splits one tile's K.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "common/launch.cuh"
#include "common/tiles.cuh"
#include "sm90/dequantize.cuh"
#include "sm90/mma.cuh"
#include "sm90/split_k.cuh"

namespace qlinear::wgmma {

constexpr int kMaxStages = 16;

template <typename T, int kTokens_, int kMaxWarps_>
struct Config {
  using Element = T;
  static constexpr int kTokens = kTokens_;
  static constexpr int kOctets = kTokens / 8;
  static constexpr int kMaxWarps = kMaxWarps_;
  // Wide tiles need the producers' registers, and only a whole warpgroup can give those up.
  static constexpr bool kWide = kTokens > 128;
  static constexpr int kProducerWarps = kWide ? 4 : 2;
  // Words converted while the previous batch multiplies. Two batches of fragments are live at once.
  static constexpr int kBatchWords = kTokens <= 32 ? 4 : 2;
  static constexpr int kBoxBytes = kTokens * kSwizzleBytes;  // half a step of x
  static constexpr int kCodesOffset = 2 * kBoxBytes;
};

struct Barriers {
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  Barrier sums_arrived;
};

// Shared memory is [stages | split-K inbox | Barriers], and a stage is [x | codes | groups].
struct Schedule {
  TileOrder tiles;
  int splits;
  int workers;  // CTAs, or clusters if K is split
  int box_rows;
  int stages;
  int stage_bytes;
  int groups_offset;
  int barriers_offset;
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
  __device__ float4* inbox() const {
    return reinterpret_cast<float4*>(shared + schedule.stages * schedule.stage_bytes);
  }
};

// Calls load(tile, step, stage, barrier) for every step of this CTA, as stages come free.
template <typename Load>
__device__ inline void produce(const Context& cta, Load load) {
  RingCursor cursor;
  for (int index = cta.first_tile; index < cta.schedule.tiles.count(); index += cta.schedule.workers) {
    const Tile tile = cta.schedule.tiles[index];
#pragma unroll 1
    for (int step = cta.first_step; step < cta.end_step; ++step, cursor.advance(cta.schedule.stages)) {
      cta.barriers.empty[cursor.stage].wait(cursor.phase ^ 1);
      load(tile, step, cta.stage(cursor), cta.barriers.full[cursor.stage]);
    }
  }
}

template <typename C>
__device__ inline void produce_weights(const Context& cta) {
  const PackedWeight& weight = cta.problem.weight;
  const CacheHint hint = cta.schedule.tiles.weights_read_once() ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
  produce(cta, [&](Tile tile, int step, uint8_t* stage, Barrier& full) {
    const int strips = min(cta.schedule.tiles.tile_strips, weight.strips - tile.strip);
    const int code_bytes = strips * kBlockBytes, group_bytes = strips * weight.block_group_bytes();
    full.arrive_and_expect_tx(code_bytes + group_bytes);
    copy_bulk(stage + C::kCodesOffset, weight.codes_at(step, tile.strip), code_bytes, full, hint);
    copy_bulk(stage + cta.schedule.groups_offset, weight.groups_at(step, tile.strip), group_bytes, full, hint);
  });
}

template <typename C>
__device__ inline void produce_activations(const Context& cta, const CUtensorMap& x) {
  cute::prefetch_tma_descriptor(&x);
  await_previous_kernel();
  produce(cta, [&](Tile tile, int step, uint8_t* stage, Barrier& full) {
    full.arrive_and_expect_tx(2 * cta.schedule.box_rows * kSwizzleBytes);
    copy_box(stage, x, step * kStepColumns, tile.token, full);
    copy_box(stage + C::kBoxBytes, x, step * kStepColumns + kStepColumns / 2, tile.token, full);
  });
}

// The main loop for one tile. Converting a batch of words overlaps the wgmmas of the batch before.
template <typename C, typename Dequantizer>
__device__ inline void multiply_tile(float4 (&sums)[C::kOctets], Dequantizer dequantize, const Context& cta,
                                     RingCursor& cursor, int warp, int lane) {
  const PackedWeight& weight = cta.problem.weight;
  const int codes_offset = C::kCodesOffset + warp * kBlockBytes + lane * 16;
  const int groups_offset = cta.schedule.groups_offset + warp * weight.block_group_bytes();
  int previous = -1;  // a stage is free once a batch of the next one has been issued and waited on

  Fragment a[2][C::kBatchWords];
  fence_sums(sums);
#pragma unroll 1
  for (int step = cta.first_step; step < cta.end_step; ++step, cursor.advance(cta.schedule.stages)) {
    const uint8_t* stage = cta.stage(cursor);
    const uint8_t* record = stage + groups_offset;
    const uint64_t x = describe_tile(stage);
    cta.barriers.full[cursor.stage].wait(cursor.phase);
    uint32_t words[8];
    reinterpret_cast<uint4*>(words)[0] = *reinterpret_cast<const uint4*>(stage + codes_offset);
    reinterpret_cast<uint4*>(words)[1] = *reinterpret_cast<const uint4*>(stage + codes_offset + kBlockBytes / 2);

#pragma unroll
    for (int batch = 0; batch < 8 / C::kBatchWords; ++batch) {
#pragma unroll
      for (int j = 0; j < C::kBatchWords; ++j) {
        const int word = batch * C::kBatchWords + j;
        if (word == 0 || (word == 4 && weight.groups_per_step >= 2) || (word % 4 == 2 && weight.groups_per_step == 4)) {
          dequantize.start_group(record, weight, lane);
          record += weight.group_bytes;
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[batch % 2][j][i] = dequantize(words[word], i);
          cute::warpgroup_fence_operand(a[batch % 2][j][i]);
        }
      }
      cute::warpgroup_arrive();
#pragma unroll
      for (int j = 0; j < C::kBatchWords; ++j) {
        const int word = batch * C::kBatchWords + j;
        mma<typename C::Element>(sums, a[batch % 2][j], x + (word / 4 * C::kBoxBytes + word % 4 * 32) / 16);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (batch == 0 && previous >= 0) cta.barriers.empty[previous].arrive();
    }
    previous = cursor.stage;
  }
  cute::warpgroup_wait<0>();
  fence_sums(sums);
  cta.barriers.empty[previous].arrive();
}

template <typename C, typename Dequantizer>
__device__ inline void consume(const Context& cta, int warp, int lane) {
  const Schedule& schedule = cta.schedule;
  const auto load_exponents = [&](int index) {
    const PackedWeight& weight = cta.problem.weight;
    const int strip = min(schedule.tiles[min(index, schedule.tiles.count() - 1)].strip + warp, weight.strips - 1);
    return reinterpret_cast<const char2*>(weight.exponents)[strip * kStripChannels / 2 + lane / 4];
  };
  char2 next_exponents = load_exponents(cta.first_tile);
  await_previous_kernel();

  RingCursor cursor;
  for (int index = cta.first_tile; index < schedule.tiles.count(); index += schedule.workers) {
    const Tile tile = schedule.tiles[index];
    const char2 exponents = next_exponents;
    next_exponents = load_exponents(index + schedule.workers);
    const OutputWriter<typename C::Element> output(cta.problem, tile.strip + warp, tile.token, lane);

    float4 sums[C::kOctets] = {};
    multiply_tile<C>(sums, Dequantizer(exponents), cta, cursor, warp, lane);

    const float2 factors = Dequantizer::output_factors(exponents);
    if (C::kWide || schedule.splits == 1) {
      output.store_all(sums, factors);
    } else {
      cute::cluster_wait();  // the peers' barriers exist
      SplitK{schedule.splits, cta.rank}.reduce_and_store(sums, cta.inbox(), cta.barriers.sums_arrived, output, factors,
                                                         warp, lane);
    }
  }
}

template <typename C, typename Dequantizer>
__global__ void __launch_bounds__((C::kMaxWarps + C::kProducerWarps) * 32, 1)
    kernel(const __grid_constant__ Problem problem, const __grid_constant__ Schedule schedule,
           const __grid_constant__ CUtensorMap x) {
#if defined(CUTE_ARCH_MMA_SM90A_ENABLED)
  uint8_t* const shared = shared_memory();
  release_next_kernel();
  if (cute::cluster_id_in_grid().x >= schedule.workers) return hold_place();
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int consumers = schedule.tiles.tile_strips;
  const int rank = cute::block_rank_in_cluster(), steps = problem.weight.steps;
  Barriers& barriers = *reinterpret_cast<Barriers*>(shared + schedule.barriers_offset);
  const Context cta{problem,
                    schedule,
                    shared,
                    barriers,
                    int(cute::cluster_id_in_grid().x),
                    rank,
                    steps * rank / schedule.splits,
                    steps * (rank + 1) / schedule.splits};

  if (threadIdx.x < schedule.stages) {
    barriers.full[threadIdx.x].init(2);
    barriers.empty[threadIdx.x].init(consumers * 32);  // every lane arrives: no slower, and racecheck can follow it
  }
  if (threadIdx.x == 0) {
    barriers.sums_arrived.init(1);
    barriers.sums_arrived.arrive_and_expect_tx(SplitK{schedule.splits, rank}.inbox_bytes(consumers * C::kOctets));
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (schedule.splits > 1) cute::cluster_arrive_relaxed();

  if (warp >= consumers) {
    if constexpr (C::kWide) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == consumers && cute::elect_one_sync()) produce_weights<C>(cta);
    if (warp == consumers + 1 && cute::elect_one_sync()) produce_activations<C>(cta, x);
  } else {
    if constexpr (C::kWide) cutlass::arch::warpgroup_reg_alloc<232>();
    consume<C, Dequantizer>(cta, warp, lane);
  }
#endif
}

template <typename C>
Schedule make_schedule(const Problem& problem, const Launch& launch) {
  const DeviceTraits& traits = device_traits(launch.device);
  Schedule schedule{TileOrder(problem, launch.warps, C::kTokens)};
  const int tiles = schedule.tiles.count();
  schedule.splits = launch.splits;
  schedule.workers = launch.splits > 1 ? tiles : ceil_div(tiles, ceil_div(tiles, traits.sm_count));
  schedule.box_rows = std::min(problem.m, C::kTokens);  // rows past M keep stale data; their sums are dropped
  schedule.groups_offset = C::kCodesOffset + launch.warps * kBlockBytes;
  schedule.stage_bytes =
      ceil_div(schedule.groups_offset + launch.warps * problem.weight.block_group_bytes(), 1024) * 1024;
  const int inbox_bytes = SplitK{launch.splits, 0}.inbox_bytes(launch.warps * C::kOctets);
  const int ring_bytes = traits.shared_budget(launch.residents) - inbox_bytes - int(sizeof(Barriers));
  schedule.stages = std::clamp(ring_bytes / schedule.stage_bytes, 2, kMaxStages);
  schedule.barriers_offset = schedule.stages * schedule.stage_bytes + inbox_bytes;
  return schedule;
}

template <typename T, int kTokens, int kMaxWarps>
void launch(const Problem& problem, const Launch& launch) {
  using C = Config<T, kTokens, kMaxWarps>;
  const PackedWeight& weight = problem.weight;
  require(device_traits(launch.device).hopper, "the wgmma kernel needs a Hopper GPU and the sm_90a build");
  require(launch.warps % 4 == 0 && launch.warps <= C::kMaxWarps &&
              launch.splits <= std::min(weight.steps, kMaxSplits) &&
              (!C::kWide || (launch.warps == C::kMaxWarps && launch.splits == 1)),
          "bad launch of the wgmma kernel");

  const Schedule schedule = make_schedule<C>(problem, launch);
  const CUtensorMap x =
      make_tensor_map(problem.x, problem.m, problem.k, problem.x_stride, schedule.box_rows, launch.device);
  const Grid grid = spread_evenly({schedule.workers * launch.splits, (launch.warps + C::kProducerWarps) * 32,
                                   schedule.barriers_offset + int(sizeof(Barriers)), launch.splits},
                                  launch);
  const auto start = [&](auto* dequantizer) {
    launch_kernel<kernel<C, std::remove_pointer_t<decltype(dequantizer)>>>(grid, launch.device, launch.stream, problem,
                                                                           schedule, x);
  };
  if (weight.zero_type > DType::kInt8) return start(static_cast<FloatZero<T>*>(nullptr));
  if (weight.scale_type != kDTypeOf<T>) return start(static_cast<SplitScale<T>*>(nullptr));
  if constexpr (kIsBf16<T>) {
    if (weight.zero_type == DType::kNone) return start(static_cast<FoldedScale*>(nullptr));
  }
  start(static_cast<NativeScale<T>*>(nullptr));
}

}  // namespace qlinear::wgmma
