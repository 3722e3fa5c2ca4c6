// Routes the pairs and copies the tokens, in one launch. Every CTA counts all the pairs for itself, which takes no
// longer than waiting for one that did, and then places its own.
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "experts/pieces.cuh"

namespace qlinear {
namespace {

constexpr int kMaxThreads = 1024, kFewThreads = 256;
constexpr int kBandTiles = 8;             // of tokens; see TileOrder
constexpr int kPrefetchBytes = 10 << 20;  // what memory delivers before the first multiplication asks for anything
constexpr int kPieceBytes = 4096;

struct Job {
  Routing routing;
  Source tokens;
  Floats weights;
  Target out;
  Table tables[2];
  Divisor tile_tokens[2], channel_tiles[2];
  int copies;  // pairs that one read of a token serves
  Divisor items_per_token;
  int items_per_cta;  // an item is `copies` pairs
  Divisor pieces_per_run;
  int pieces_per_cta;  // to prefetch
};

struct Census {
  int earlier[kMaxExperts], later[kMaxExperts];  // each expert's pairs before this CTA's first, and from it on
  int first_row[kMaxExperts + 1];
  int first_tile[2][kMaxExperts + 1];  // of tokens
  int placed[kMaxExperts];

  __device__ int pairs(int expert) const { return earlier[expert] + later[expert]; }
};

// By one warp. sums[e] becomes the total of size(0), ..., size(e - 1), up to e = experts.
template <typename Size>
__device__ void running_sums(int* sums, int experts, Size size) {
  const int each = ceil_div(experts, 32) | 1;  // odd, so that the lanes keep to different banks
  const int lane = threadIdx.x % 32, end = min(experts, (lane + 1) * each);
  int own = 0;
#pragma unroll 4
  for (int expert = lane * each; expert < end; ++expert) own += size(expert);
  int through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += below;
  }
  if (lane == 31) sums[experts] = through;
#pragma unroll 4
  for (int expert = lane * each, sum = through - own; expert < end; sum += size(expert++)) sums[expert] = sum;
}

// Expert by expert. `thread` counts from 0 to `threads` over the whole grid.
__device__ void list_tiles(const Job& job, const Census& census, int side, int thread, int threads) {
  const RoutedTiles& tiles = job.tables[side].tiles;
  const int* const first_tile = census.first_tile[side];
  const int experts = job.routing.experts, channel_tiles = job.channel_tiles[side];
  const int count = first_tile[experts] * channel_tiles;
  if (thread == 0) *tiles.count = count;
  for (int index = thread; index < count; index += threads) {
    const int slot = job.channel_tiles[side].div(index);
    int expert = 0;  // the last that starts no later, since those without a pair start where the next one does
    for (int step = 1 << (31 - __clz(experts)); step > 0; step /= 2)
      expert += first_tile[min(expert + step, experts)] <= slot ? step : 0;
    const int band = (slot - first_tile[expert]) / kBandTiles * kBandTiles;
    const int width = min(kBandTiles, first_tile[expert + 1] - first_tile[expert] - band);
    const int within = index - (first_tile[expert] + band) * channel_tiles;
    const int channel_tile = width == 1 ? within : within / width;
    // An expert's tiles are as equal as whole granules allow, since a narrow one is the least efficient.
    const int own = band + within - channel_tile * width, all = first_tile[expert + 1] - first_tile[expert];
    int token = census.first_row[expert], end = token + census.pairs(expert);
    if (all > 1) {
      const int granules = ceil_div(census.pairs(expert), tiles.granule), each = granules / all, more = granules % all;
      token += (own * each + min(own, more)) * tiles.granule;
      end = min(end, token + (each + (own < more)) * tiles.granule);
    }
    tiles.list[index] = {channel_tile * tiles.strips, token, expert * job.tables[side].strips, end};
  }
}

// By one warp. Memory would idle, and any chosen expert's weights stay in L2 until their turn. CTAs take different
// parts, since their pairs may have the same expert.
__device__ void prefetch_weights(const Job& job) {
  const StoredCodes& codes = job.tables[0].codes;
  const int pieces = codes.runs * job.pieces_per_run, lane = threadIdx.x % 32;
  int run, within;
  job.pieces_per_run(run, within, (blockIdx.x * pieces / gridDim.x + lane) % pieces);
  const int pair = blockIdx.x % job.routing.pairs;
  await_previous_kernel();
  if (const int expert = expert_of(job.routing, pair); expert >= 0 && lane < job.pieces_per_cta)
    prefetch_bulk(codes.data + run * codes.run_stride + expert * codes.expert_bytes + int64_t(within) * kPieceBytes,
                  kPieceBytes);
}

template <typename T, typename RowOf>
__device__ void copy_step(const Job& job, int item, int step, RowOf row_of) {
  const int pair = item * job.copies, expert = job.copies == 1 ? expert_of(job.routing, pair) : 0;
  TeamWriter<T> writer(job.out, step);
  const int64_t start = int64_t(job.items_per_token.div(item)) * job.tokens.stride;
  const auto load = [&](int i) {
    return Piece<T>::load({job.tokens.data, kDTypeOf<T>}, start, writer.columns(i, job.tokens.columns, max(expert, 0)));
  };
  Piece<T> pieces[] = {load(0), load(1)};
  if (job.weights.data != nullptr) {
    const float weight = read(job.weights, pair);
#pragma unroll
    for (int i = 0; i < 2 * kPieceColumns; ++i) pieces[i / kPieceColumns].values[i % kPieceColumns] *= weight;
  }
  writer.hold(pieces[0].rounded(), pieces[1].rounded());
#pragma unroll 4
  for (int copy = 0; copy < job.copies; ++copy) {
    if (const int row = row_of(pair + copy); row >= 0 && expert >= 0) writer.store(row, expert);
  }
}

// For so few pairs that they seldom share an expert. One without an expert gets a tile too, which nothing reads.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1) unsorted_kernel(const __grid_constant__ Job job) {
  release_next_kernel();
  const Routing& routing = job.routing;
  if (job.pieces_per_cta > 0 && threadIdx.x >= blockDim.x - 32) prefetch_weights(job);
  await_previous_kernel();
  const int pair = blockIdx.x, row = pair * routing.alignment;
  if (pair >= routing.pairs) return;
  for (int step = threadIdx.x / kTeamLanes; step < job.out.steps; step += blockDim.x / kTeamLanes)
    copy_step<T>(job, pair, step, [&](int) { return row; });
  const int expert = expert_of(routing, pair), from_last = blockDim.x - 1 - threadIdx.x;
  if (from_last == 0) routing.rows[pair] = expert < 0 ? -1 : row;
  for (int side = 0; side < 2 && job.tables[side].tiles.list != nullptr; ++side) {
    const auto& [tiles, strips, codes] = job.tables[side];
    const int channel_tiles = job.channel_tiles[side];
    if (from_last == 0 && pair == 0) *tiles.count = routing.pairs * channel_tiles;
    for (int tile = from_last; tile < channel_tiles; tile += blockDim.x)
      tiles.list[pair * channel_tiles + tile] = {tile * tiles.strips, row, max(expert, 0) * strips, row + 1};
  }
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1) spread_kernel(const __grid_constant__ Job job) {
  __shared__ Census census;
  release_next_kernel();
  const Routing& routing = job.routing;
  const int warp = threadIdx.x / 32, first_item = blockIdx.x * job.items_per_cta;
  const int first = first_item * job.copies, end = min(routing.pairs, first + job.items_per_cta * job.copies);
  for (int expert = threadIdx.x; expert < routing.experts; expert += blockDim.x)
    census.earlier[expert] = census.later[expert] = census.placed[expert] = 0;
  __syncthreads();
  if (job.pieces_per_cta > 0 && warp == blockDim.x / 32 - 1) prefetch_weights(job);
  await_previous_kernel();

  if (first < end && threadIdx.x * 64 < job.tokens.columns) {
    const int64_t start = int64_t(job.items_per_token.div(first_item)) * job.tokens.stride;
    prefetch_line(static_cast<const T*>(job.tokens.data) + start + threadIdx.x * 64);
  }
  constexpr int kLoads = 4;
  for (int base = threadIdx.x; base < routing.pairs; base += kLoads * blockDim.x) {
    int experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) experts[i] = expert_of(routing, min(base + i * blockDim.x, routing.pairs - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int pair = base + i * blockDim.x;
      if (pair < routing.pairs && experts[i] >= 0)
        atomicAdd((pair < first ? census.earlier : census.later) + experts[i], 1);
    }
  }
  __syncthreads();
  if (warp < 2) {
    const Divisor& tokens = job.tile_tokens[warp];
    running_sums(census.first_tile[warp], routing.experts,
                 [&](int expert) { return tokens.div(census.pairs(expert) + tokens - 1); });
  } else if (warp == 2) {
    running_sums(census.first_row, routing.experts,
                 [&](int expert) { return (census.pairs(expert) + routing.alignment - 1) & -routing.alignment; });
  }
  __syncthreads();

  // Atomics order the rows within an expert, on which no result depends.
  for (int pair = first + threadIdx.x; pair < end; pair += blockDim.x) {
    const int expert = expert_of(routing, pair);
    routing.rows[pair] =
        expert < 0 ? -1 : census.first_row[expert] + census.earlier[expert] + atomicAdd(&census.placed[expert], 1);
  }
  __syncthreads();
  // The last warps list the tiles, since with few tokens only the first ones copy.
  const int from_last = blockDim.x - 1 - threadIdx.x, side = from_last / 32 % 2;
  if (job.tables[side].tiles.list != nullptr) {
    const int thread = (from_last / 64 * gridDim.x + blockIdx.x) * 32 + from_last % 32;
    list_tiles(job, census, side, thread, gridDim.x * blockDim.x / 2);
  }
  for (int team = threadIdx.x / kTeamLanes;; team += blockDim.x / kTeamLanes) {
    int item, step;
    job.out.steps(item, step, team);
    if ((first_item + item) * job.copies >= end) return;
    copy_step<T>(job, first_item + item, step, [&](int pair) { return routing.rows[pair]; });
  }
}

template <typename T>
void launch_job(const Job& job, const Grid& grid, bool sorts, int device, cudaStream_t stream) {
  if (sorts) launch_kernel<spread_kernel<T>>(grid, device, stream, job);
  else launch_kernel<unsorted_kernel<T>>(grid, device, stream, job);
}

}  // namespace

void ExpertSteps::spread(Source tokens, Floats weights, Target out, Table first, Table second) const {
  const int sms = device_traits(device).sm_count;
  Job job{routing, tokens, weights, out, {first, second}};
  for (int side = 0; side < 2 && job.tables[side].tiles.list != nullptr; ++side) {
    const Table& table = job.tables[side];
    job.tile_tokens[side] = table.tiles.tokens;
    job.channel_tiles[side] = ceil_div(table.strips, table.tiles.strips);
  }
  const int64_t run_pieces = first.codes.expert_bytes / kPieceBytes, pieces = run_pieces * first.codes.runs;
  if (device_traits(device).hopper && routing.pairs <= 8 * routing.experts && pieces > 0 && pieces <= INT_MAX / sms) {
    job.pieces_per_run = run_pieces;
    job.pieces_per_cta = std::min<int64_t>(kPrefetchBytes / kPieceBytes, pieces * routing.pairs) / sms;
  }
  const bool rows_differ = weights.data != nullptr || out.order != nullptr || out.owners != nullptr;
  job.copies = rows_differ || routing.pairs <= sms ? 1 : routing.top_k;
  job.items_per_token = routing.top_k / job.copies;
  const int items = routing.pairs / job.copies;
  job.items_per_cta = ceil_div(items, sms);
  require(int64_t(job.items_per_cta) * out.steps <= INT_MAX / 2, "too many tokens for one call of the experts");
  const int lanes =
      round_up<int>(std::min<int64_t>(int64_t(job.items_per_cta) * out.steps * kTeamLanes, kMaxThreads), 64);
  Grid grid{sms, std::clamp(std::max(lanes + 64, round_up(routing.pairs / 8, 64)), kFewThreads, kMaxThreads)};
  grid.leaves_shared_memory = true;
  const bool seldom_shared = routing.pairs == routing.top_k || 8 * routing.pairs <= routing.experts;
  const bool sorts = !seldom_shared || routing.pairs > std::min(routing.experts, sms);
  (type == DType::kBFloat16 ? launch_job<bf16> : launch_job<fp16>)(job, grid, sorts, device, stream);
}

}  // namespace qlinear
