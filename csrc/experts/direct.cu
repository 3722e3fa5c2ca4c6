// A CTA is a few teams of warps. Each team is the streaming kernel on one row of x and one expert's strips: the gate's
// and the up projection's for a pair in the first launch, and those of each of a token's pairs in the second.
#include "experts/direct.h"
#include "experts/gate.cuh"
#include "experts/pieces.cuh"
#include "sm80/stream.cuh"

namespace qlinear::stream {
namespace {

constexpr int kStripsInFlight = 32;  // on each SM, summed over its warps. With fewer, memory waits for them
// The second launch finds its weights in L2, so its ring can be short, and more of its CTAs fit in one wave.
constexpr int kFirstStages = 4, kSecondStages = 2, kPrefetchedSteps = 8;

// Shared memory is [every team's, as in the streaming kernel | every warp's sums].
struct Teams {
  int count;
  Divisor warps;  // of each
  int bytes;      // of each
  int strips;     // of y
  Divisor channel_tiles, top_k;
  RingShape ring;
};

// Asks L2 for the steps that a warp will take after its first, with a lane for each.
template <typename C>
__device__ void prefetch_steps(const Problem& problem, int expert_strip, int strip, Place place) {
  const TiledWeight& weight = problem.tiled;
  const int step = place.warp + (1 + place.lane) * place.warps, strips = min(C::kStrips, problem.strips - strip);
  if (place.lane >= kPrefetchedSteps || step >= problem.steps) return;
  prefetch_bulk(weight.codes_at(step, expert_strip + strip), strips * C::Codes::kBlockBytes);
  prefetch_bulk(weight.groups_at(step, expert_strip + strip), strips * weight.block_group_bytes());
}

template <typename C>
__global__ void __launch_bounds__(kMaxDirectWarps * 32, C::kResidents)
    direct_kernel(const __grid_constant__ DirectJob job, const __grid_constant__ Teams teams) {
  using T = typename C::Element;
  constexpr int kChannels = C::kStrips * kStripChannels;
  const Problem& problem = job.problem;
  uint8_t* const shared = shared_memory();
  const int lane = threadIdx.x % 32, cta_warp = kept_uniform(threadIdx.x / 32), warps = teams.warps;
  int item, channel_tile, team, warp;
  teams.channel_tiles(item, channel_tile, blockIdx.x);
  teams.warps(team, warp, cta_warp);
  const int pair = job.is_first ? item : item * teams.count + team, row = job.is_first ? teams.top_k.div(pair) : pair;
  const int team_strip = job.is_first ? team * teams.strips : 0, strip = team_strip + channel_tile * C::kStrips;
  uint8_t* const memory = shared + team * teams.bytes;

  // The first launch lets the second start only once the routing is there, so that one need not wait to read it.
  if (job.is_first) await_previous_kernel();
  release_next_kernel();
  const int chosen = kept_uniform(expert_of</*kIsEarly=*/true>(job.routing, pair)), expert = max(chosen, 0);
  const Place place{row, /*rows=*/1, warp, warps, unsigned(lane)};
  const WarpRing<C> ring(problem, teams.ring, memory, {strip, row, expert * problem.strips}, place);
  typename C::Input input(problem, teams.ring, memory, place);
  ring.start();
  if (!job.is_first) {
    prefetch_steps<C>(problem, expert * problem.strips, strip, place);
    await_previous_kernel();
  }
  ring.fill(input);

  const int channel = min(strip * kStripChannels + lane, problem.n - 1);
  const float weight = job.weights.data != nullptr ? read(job.weights, pair) : 1.0f;
  const float bias = job.bias.data != nullptr && warp == 0 ? read(job.bias, int64_t(expert) * problem.n + channel) : 0;
  const OutputFactor<C> factor(problem, expert * problem.strips, channel);
  float4 sums[C::kStrips][1] = {};
  multiply_steps<C>(sums, ring, input);

  // A pair without an expert has run the first one, only to keep step with the CTA.
  float* const of_warps = reinterpret_cast<float*>(shared + teams.count * teams.bytes);
  float product = 0.0f;
#pragma unroll
  for (int i = 0; i < C::kStrips; ++i) {
    const int owner = lane % kStripChannels / 2 * 4;
    const float even = __shfl_sync(~0u, sums[i][0].x, owner), odd = __shfl_sync(~0u, sums[i][0].z, owner);
    if (lane / kStripChannels == i) product = (lane % 2 ? odd : even) * factor.value();
  }
  of_warps[cta_warp * 32 + lane] = chosen < 0     ? 0.0f
                                   : job.is_first ? fmaf(product, weight, bias)
                                                  : (product + bias) * weight;
  __syncthreads();
  const int column = channel_tile * kChannels + threadIdx.x;
  if (threadIdx.x >= kChannels || column >= job.y_columns) return;
  const auto total = [&](int first_team, int count) {
    float sum = 0.0f;
#pragma unroll 4
    for (int i = first_team * warps; i < (first_team + count) * warps; ++i) sum += of_warps[i * 32 + lane];
    return sum;
  };
  float result[] = {total(0, job.is_first ? 1 : teams.count)};
  if (job.is_first) apply_gate(job.gate, result, {total(teams.count - 1, 1)});
  static_cast<T*>(problem.y)[int64_t(item) * job.y_columns + column] = T(result[0]);
}

int team_count(const DirectJob& job) { return job.is_first ? 1 + (job.gate.up_column != 0) : job.routing.top_k; }
int strips_of_y(const DirectJob& job) { return job.problem.strips / (job.is_first ? team_count(job) : 1); }
int rows_of_y(const DirectJob& job) { return job.routing.pairs / (job.is_first ? 1 : team_count(job)); }

template <typename C>
bool launch_teams(const DirectJob& job, bool rehearses, int device, cudaStream_t stream) {
  const Problem& problem = job.problem;
  const DeviceTraits& traits = device_traits(device);
  Teams teams{team_count(job)};
  teams.strips = strips_of_y(job);
  teams.channel_tiles = ceil_div(teams.strips, C::kStrips), teams.top_k = job.routing.top_k;
  const int ctas = teams.channel_tiles * rows_of_y(job);
  const int wanted = ceil_div(kStripsInFlight * traits.sm_count, ctas * teams.count * C::kStrips);
  const int most = std::min(wanted, kMaxDirectWarps / teams.count), turns = ceil_div(problem.steps, most);
  teams.warps = ceil_div(problem.steps, turns);

  teams.ring = ring_shape<C>(problem, std::min(turns, C::kStages), /*reads_once=*/true);
  teams.bytes = round_up(shared_bytes<C>(problem, teams.ring, teams.warps), 128);
  const int threads = teams.count * teams.warps * 32;
  Grid grid{ctas, threads, teams.count * teams.bytes + threads * int(sizeof(float))};
  grid.leaves_shared_memory = true;
  if (grid.shared_bytes > traits.shared_bytes) return false;
  if (!rehearses) launch_kernel<direct_kernel<C>>(grid, device, stream, job, teams);
  return true;
}

template <typename T, typename Codes, Form kForm, int kChannels>
bool launch_job(const DirectJob& job, bool rehearses, int device, cudaStream_t stream) {
  return with_groups<Codes>(job.problem, [&](auto groups) {
    using First = Config<T, Codes, kForm, kChannels, 1, kMaxDirectWarps, groups, kFirstStages>;
    using Second = Config<T, Codes, kForm, kChannels, 1, kMaxDirectWarps, groups, kSecondStages>;
    return (job.is_first ? launch_teams<First> : launch_teams<Second>)(job, rehearses, device, stream);
  });
}

template <typename T, int kChannels>
auto launcher_of_width(const Problem& problem) {
  if (problem.tiled.scale_type == DType::kE8m0) return launch_job<T, Mxfp4, Form::kWide, kChannels>;
  if (problem.tiled.scale_type == DType::kE4m3) return launch_job<T, Nvfp4, Form::kWide, kChannels>;
  if (problem.tiled.block_bytes == Int8::kBlockBytes) return launch_job<T, Int8, Form::kWide, kChannels>;
  if (problem.rule.type == DType::kNone) return launch_job<T, Int4, Form::kWide, kChannels>;
  return launch_job<T, Int4, Form::kRaw, kChannels>;
}

template <typename T>
auto launcher_for(const DirectJob& job, int sm_count) {
  const bool is_wide = rows_of_y(job) * ceil_div(strips_of_y(job), 2) >= sm_count;
  return is_wide ? launcher_of_width<T, 2 * kStripChannels>(job.problem)
                 : launcher_of_width<T, kStripChannels>(job.problem);
}

}  // namespace
}  // namespace qlinear::stream

namespace qlinear {

bool launch_direct(const DirectJob& job, bool rehearses, int device, cudaStream_t stream) {
  const auto choose = job.problem.x.type == DType::kBFloat16 ? stream::launcher_for<bf16> : stream::launcher_for<fp16>;
  return choose(job, device_traits(device).sm_count)(job, rehearses, device, stream);
}

}  // namespace qlinear
