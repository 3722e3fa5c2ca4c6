// Attention for one new token of each sequence, with its rotation and its write to the cache.
//
// A CTA has one head of keys and values, and up to 8 of the query heads that share it. Its warps take tiles of slots
// in turn. Where that leaves most of the GPU idle, a cluster shares the slots, and for very many, several clusters do.
// Its time is that of one chain of instructions, so all that can goes before the wait for the previous kernel.
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "decoder/attend_warp.cuh"
#include "sm90/tma.cuh"

namespace qlinear {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kRoundSlots = kWarps * kTileSlots;
constexpr int kPartsAtOnce = 8, kMostSplits = 32;
constexpr int kRoundsPerSplit = 2;    // which take as long as a second kernel
constexpr int kPrefetchedRounds = 6;  // after the first
static_assert(kWarps == kCtaHeads, "each warp rotates one query");

// The start of shared memory. The sums of the warps follow, and then those of the cluster, as [parts][heads][kColumns].
template <int kColumns>
struct Staging {
  static constexpr int kPieces = kColumns / kPieceColumns;

  uint4 queries[kCtaHeads][kPieces + 4];  // padded, so that two fall into different banks
  uint4 key[kPieces], value[kPieces];
  Weighting weightings[kWarps + kMaxSplits][kCtaHeads];
  alignas(16) Barrier parts_arrived;
};

// Four columns of a head, over some of the slots.
struct Part {
  Weighting weighting = {kLowestPeak, 0.0f};
  float4 sums = {};

  template <typename Load>
  __device__ void add(int count, Load load) {
    Part parts[kPartsAtOnce];
    float peak = weighting.peak;
#pragma unroll
    for (int i = 0; i < kPartsAtOnce; ++i) {
      if (i < count) parts[i] = load(i);
      peak = fmaxf(peak, parts[i].weighting.peak);
    }
    Part total{{peak, 0.0f}};
    total.include(*this);
    for (const Part& part : parts) total.include(part);
    *this = total;
  }

  template <typename T>
  __device__ void store(const AttendJob& job, RowIndex head, int column) const {
    const float sink = job.sinks.data ? two_to_the(read(job.sinks, head.middle) * kLog2E - weighting.peak) : 0.0f;
    const float factor = weighting.total == 0 ? 0.0f : __fdividef(1.0f, weighting.total + sink);
    *reinterpret_cast<uint2*>(head.in<T>(job.y) + column) = {as_bits(round_pair<T>(sums.x * factor, sums.y * factor)),
                                                             as_bits(round_pair<T>(sums.z * factor, sums.w * factor))};
  }

  // Its peak must be no higher than this one's.
  __device__ void include(const Part& other) {
    const float share = two_to_the(other.weighting.peak - weighting.peak);
    weighting.total = fmaf(other.weighting.total, share, weighting.total);
    sums = {fmaf(other.sums.x, share, sums.x), fmaf(other.sums.y, share, sums.y), fmaf(other.sums.z, share, sums.z),
            fmaf(other.sums.w, share, sums.w)};
  }
};

__device__ float* partial_of(const AttendJob& job, RowIndex head, int split) {
  return job.partials + ((int64_t(head.outer) * job.heads + head.middle) * job.splits + split) * job.partial_floats();
}

// Asks L2 for the tiles of the warp's next rounds.
__device__ void prefetch_rounds(const AttendJob& job, RowIndex shared, int first, int advance, int stored, int lane) {
  if (lane >= kPrefetchedRounds) return;
  shared.inner = first + (lane + 1) * advance;
  const int slots = min(kTileSlots, stored - shared.inner);
  if (slots > 0 && job.keys.strides[2] == job.key_columns && job.values.strides[2] == job.value_columns) {
    prefetch_bulk(shared.pieces(job.keys), 2 * slots * job.key_columns);
    prefetch_bulk(shared.pieces(job.values), 2 * slots * job.value_columns);
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads, kColumns <= 128 ? 2 : 1)
    attend_kernel(const __grid_constant__ AttendJob job, int octets) {
  auto* const staging = reinterpret_cast<Staging<kColumns>*>(shared_memory());
  const int lane = threadIdx.x % 32, warp = kept_uniform(threadIdx.x / 32), group = job.heads / job.shared_heads;
  const int sharers = job.cluster * job.splits, sharer = blockIdx.x % sharers, rank = sharer % job.cluster;
  const int octet = blockIdx.x / sharers % octets, sequence_and_head = blockIdx.x / sharers / octets;
  const RowIndex shared{kept_uniform(sequence_and_head / job.shared_heads),
                        kept_uniform(sequence_and_head % job.shared_heads), 0};
  const int heads = kept_uniform(min(kCtaHeads, group - octet * kCtaHeads));
  const int first_head = kept_uniform(shared.middle * group + octet * kCtaHeads);
  const int lane_head = min(lane / 4, heads - 1), advance = sharers * kRoundSlots;
  const bool has_cluster = kHopperCode && job.cluster > 1;
  const int fours = heads * kColumns / 4;  // of sums in a part
  if (has_cluster) {
    if (rank == 0 && threadIdx.x == 0) {
      staging->parts_arrived.init(1);
      cutlass::arch::fence_barrier_init();
      staging->parts_arrived.arrive_and_expect_tx(job.cluster * (fours + heads) * sizeof(float4));
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }
  if (!job.is_early) await_previous_kernel();

  const int stored =
      kept_uniform(job.slot ? max(int64_t(0), min(int64_t(job.slots - 1), __ldcg(job.slot))) : job.slots);
  const int end = stored + (job.slot != nullptr);
  int first = sharer * kRoundSlots + warp * kTileSlots;
  WarpAttention<T, kColumns> attention(job, {shared.outer, first_head + lane_head, 0}, shared, stored, end, lane);
  attention.fetch_keys(first);
  attention.fetch_values(first);
  prefetch_rounds(job, shared, first, advance, stored, lane);

  // A lane has one piece of its warp's query. The last two warps also have the new key and the new value.
  const PieceRotation<T> rotate(job.rotation, shared, lane);
  const bool has_query = warp < heads && lane * kPieceColumns < job.key_columns, has_key = warp == kWarps - 1;
  const bool has_new = job.slot != nullptr && warp >= kWarps - 2 && stored / kRoundSlots % sharers == sharer;
  const bool has_new_piece = has_new && lane * kPieceColumns < (has_key ? job.key_columns : job.value_columns);
  const uint4* const query = RowIndex{shared.outer, first_head + warp, 0}.pieces(job.queries) + lane;
  const uint4* const source = shared.pieces(has_key ? job.new_keys : job.new_values) + lane;
  uint4* const target = RowIndex{shared.outer, shared.middle, stored}.pieces(has_key ? job.keys : job.values) + lane;
  await_previous_kernel();
  release_next_kernel();  // not sooner: a later attention counts on that, and these CTAs would crowd the next kernel's

  const uint4 query_piece = has_query ? rotate(query) : uint4{};
  const uint4 new_piece = !has_new_piece ? uint4{} : has_key ? rotate(source) : *source;
  if (lane < staging->kPieces) {
    staging->queries[warp][lane] = query_piece;
    if (has_new) (has_key ? staging->key : staging->value)[lane] = new_piece;
  }
  if (has_new_piece && octet == 0) *target = new_piece;
  __syncthreads();

#pragma unroll 1
  for (; first < end; first += advance) {
    attention.insert_new(staging->key, staging->value, first);
    attention.weigh(staging->queries[lane_head]);
    if (first + advance < end) attention.fetch_keys(first + advance);
    attention.add_values();
    if (first + advance < end) attention.fetch_values(first + advance);
  }

  // Join the warps' parts, and then the cluster's, always in the same order.
  auto* const sums = reinterpret_cast<float4*>(staging + 1);
  const auto joined = [&](int first_part, int count, int four) {
    Part total;
    total.add(count, [&](int i) {
      return Part{staging->weightings[first_part + i][four / (kColumns / 4)], sums[(first_part + i) * fours + four]};
    });
    return total;
  };
  attention.report(reinterpret_cast<float*>(sums + warp * fours), staging->weightings[warp], heads);
  __syncthreads();
  if constexpr (kHopperCode) {
    if (has_cluster) {
      cute::cluster_wait();
      for (int four = threadIdx.x; four < fours; four += kThreads) {
        const Part own = joined(0, kWarps, four);
        auto* const weighting = reinterpret_cast<float4*>(&staging->weightings[kWarps + rank][four / (kColumns / 4)]);
        send(own.sums, sums + (kWarps + rank) * fours + four, staging->parts_arrived, /*rank=*/0);
        if (four % (kColumns / 4) == 0)
          send({own.weighting.peak, own.weighting.total}, weighting, staging->parts_arrived, /*rank=*/0);
      }
      if (rank != 0) return;
      staging->parts_arrived.wait(0);
    }
  }
  for (int four = threadIdx.x; four < fours; four += kThreads) {
    const RowIndex head{shared.outer, first_head + four / (kColumns / 4), 0};
    const int column = four % (kColumns / 4) * 4;
    if (column >= job.value_columns) continue;
    const Part total = joined(has_cluster ? kWarps : 0, has_cluster ? job.cluster : kWarps, four);
    if (job.splits == 1) {
      total.store<T>(job, head, column);
    } else {
      float* const partial = partial_of(job, head, sharer / job.cluster);
      *reinterpret_cast<float4*>(partial + column) = total.sums;
      if (column == 0) *reinterpret_cast<Weighting*>(partial + job.value_columns) = total.weighting;
    }
  }
}

// A CTA has one head.
template <typename T>
__global__ void __launch_bounds__(kMaxHeadColumns / 4) join_kernel(const __grid_constant__ AttendJob job) {
  release_next_kernel();
  const RowIndex head{int(blockIdx.x) / job.heads, int(blockIdx.x) % job.heads, 0};
  const int column = 4 * threadIdx.x;
  const float* partial = partial_of(job, head, 0);
  await_previous_kernel();
  Part total;
  for (int left = job.splits; left > 0; left -= kPartsAtOnce, partial += kPartsAtOnce * job.partial_floats()) {
    total.add(left, [&](int i) {
      const float* const own = partial + i * job.partial_floats();
      return Part{*reinterpret_cast<const Weighting*>(own + job.value_columns),
                  *reinterpret_cast<const float4*>(own + column)};
    });
  }
  total.store<T>(job, head, column);
}

int octets_of(const AttendJob& job) { return ceil_div(job.heads / job.shared_heads, kCtaHeads); }

template <typename T, int kColumns>
void launch_attend(const DecoderSteps& steps, const AttendJob& job) {
  const int heads = std::min(kCtaHeads, job.heads / job.shared_heads), octets = octets_of(job);
  const int parts = kWarps + (job.cluster > 1 ? job.cluster : 0);
  Grid grid{job.batch * job.shared_heads * octets * job.splits * job.cluster, kThreads,
            int(sizeof(Staging<kColumns>) + parts * heads * kColumns * sizeof(float)), job.cluster, true};
  launch_kernel<attend_kernel<T, kColumns>>(grid, steps.device, steps.stream, job, octets);
  if (job.splits == 1) return;
  grid.ctas = job.batch * job.heads, grid.threads = job.value_columns / 4, grid.shared_bytes = 0, grid.cluster = 1;
  launch_kernel<join_kernel<T>>(grid, steps.device, steps.stream, job);
}

template <typename T>
void launch_by_columns(const DecoderSteps& steps, const AttendJob& job) {
  const int columns = std::max(job.key_columns, job.value_columns);
  require(columns <= kMaxHeadColumns, "a head is too wide for the attention kernel");
  if (columns <= 64) launch_attend<T, 64>(steps, job);
  else if (columns <= 128) launch_attend<T, 128>(steps, job);
  else launch_attend<T, kMaxHeadColumns>(steps, job);
}

}  // namespace

void DecoderSteps::divide(AttendJob& job) const {
  const DeviceTraits& traits = device_traits(device);
  const int groups = job.batch * job.shared_heads * octets_of(job), rounds = ceil_div(job.slots, kRoundSlots);
  const int room = std::max(1, (rounds > 2 * kRoundsPerSplit ? 2 : 1) * traits.sm_count / groups);
  job.cluster = traits.hopper ? std::min({room, rounds, kMaxSplits}) : 1;
  job.splits = std::max(1, std::min({room / job.cluster, rounds / (job.cluster * kRoundsPerSplit), kMostSplits}));
}

void DecoderSteps::attend(const AttendJob& job) const {
  if (type == DType::kBFloat16) launch_by_columns<bf16>(*this, job);
  else launch_by_columns<fp16>(*this, job);
}

}  // namespace qlinear
