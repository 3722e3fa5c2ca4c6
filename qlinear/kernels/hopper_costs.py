"""Where the time goes in the sm_90a code, whose kernels start during the one before."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from qlinear.kernels.catalog import Gpu, footprint
from qlinear.kernels.cost_terms import TERMS, named_terms, overlapped
from qlinear.kernels.families import STREAMING, Kernel, Shape
from qlinear.kernels.tiling import STEP, STRIP

# In microseconds, as `evals/tune.py` fits them to an H100. Each family has the latency of a call and of a step, the
# work for a unit (16 rows of a tile by one step), and the same for each 8 columns.
FAMILY_COSTS = {
    "stream": (0.659, 0.457, 0.0154, 0.00381),
    "fused": (0.559, 0.487, 0.0154, 0.0119),
    "stream8": (0.545, 0.363, 0.00977, 0.00315),
    "wgmma16": (1.68, 0.119, 0.0194, 0.00222),
    "wgmma8_e4m3": (1.52, 0.121, 0.018, 0.00149),
    "wgmma8_int8": (1.49, 0.097, 0.0129, 0.00187),
    "swapped": (1.31, 0.0447, 0.0107, 0.00352),
    "unswapped": (1.67, 0.0932, 0.000188, 0.00164),
}
COSTS = {
    "dram_per_mb": 0.173,
    "plain_unit": 0.0038,  # what a streaming kernel adds to a unit of a row-major weight
    "stream_per_mb": 0.204,  # and what it has in the place of dram_per_mb
    "plain_per_mb": 0.0159,  # plus this for a row-major one
    "tall_per_mb": 0.0807,  # what a pipeline adds for a tile of 256 such rows
    "l2_per_kb": 0.00187,  # into one SM
    "reread_per_mb": 0.0418,  # of weights that several tiles of tokens read, and so must stay in L2
    "overlap": 1.19,  # how sharply the slower of an SM's concurrent activities hides the faster
    "dram_overlap": 1.8,  # the same, between the SMs and memory
    "cold_start": 0.31,  # when the previous kernel left no room to start early
    "stream_cold_start": 0.144,  # the same for a streaming kernel
    "tile": 0.314,  # a persistent CTA's pause between tiles
    "crowding": 0.602,  # chance that a small kernel's CTAs push two of ours onto one SM
    "deep_ring": 0.35,  # of a ring of 100 kB per SM, without a quantizer before it; it grows with the square
    "quantized_ring": 1.33,  # the same after a quantizer, where it grows in proportion
    "fetch": 0.205,  # the latency of a load, which a ring's stages share
    "two_stages": 0.119,  # share of its time that a Hopper kernel stalls with so short a ring
    "consumer": 0.0116,  # setting up one warp of a Hopper kernel
    "store": 0.0101,  # per 16 x 8 sums
    "exchange": 0.0194,  # and what they add by crossing a cluster
    "team_chain": 0.0975,  # share of a step's latency that is left with two teams
    "plain_team_chain": 0.418,  # the same for a row-major weight
    "team": 0.378,  # adding up two teams' sums
    "team_exchange": 0.0126,  # and for each 16 x 8 of them
    "rank": 0.129,  # launching each CTA of a cluster, and waiting for it
    "warp": 0.0372,  # setting up one warp of a streaming kernel, and adding its sums
    "turn": 2.33,  # how many times as long as the SM one of its warps takes for a step
    "stream_crowding": 0.771,  # in the place of crowding
    "wave": 0.398,  # starting a wave of its CTAs
    "quantize": 0.667,  # a separate kernel for the activations
    "no_room": 0.637,  # which starts later if a streaming kernel takes all registers
    "fused_token": 0.00443,  # quantizing a token's step in the GEMM instead
    "survey": 0.209,  # and first finding its scale, where that spans the row
    # These are set from an H200's times.
    "gather": 0.3,  # a CTA's fetch of whole rows, to follow act-order itself
    "gathered_token": 0.006,  # and its work for a token's step
    "second_launch": 3.0,  # for a last wave that splits K
    "idle_sms": 0.1,  # share of that split's saving that is lost, since idle SMs leave power to the others
} | named_terms(FAMILY_COSTS)
# In a decode step of `accelerate`, a small kernel runs before every layer. `evals/tune_steps.py` fits these for that.
STEP_CHANGES = {
    "crowding": 0.866,
    "stream_crowding": 0.342,
    "quantized_ring": 0.845,
    "quantize": 1.24,
    "half_registers": 0.8,  # for a streaming kernel that takes more, and so leaves the next little room
}
STEP_COSTS = COSTS | STEP_CHANGES


def splits_last_wave(kernel: Kernel, gpu: Gpu, tiles: int) -> bool:
    """As csrc/sm90/pipeline.cuh decides."""
    splits = kernel.last_wave_splits
    return splits > 1 and tiles > gpu.sm_count and 0 < tiles % gpu.sm_count <= gpu.clusters[splits - 1]


class Placing(NamedTuple):
    """How a call's tiles meet the busiest SM."""

    rounds: int  # its tiles
    together: int  # of them at a time
    steps: int  # of each
    stages: int
    starts_cold: bool  # since the GEMM right before it left no room
    after_small_kernel: bool  # a quantizer, a gather, or one between the layers
    load: float  # the rounds, with those that a small kernel may push there

    @property
    def waves(self) -> int:
        return -(-self.rounds // self.together)


class Times(NamedTuple):
    work: float  # of an SM, for one step of a tile
    latency: float  # of all its steps
    extra: float  # which nothing hides
    per_mb: float  # of weights from memory
    stalls: float = 0.0  # as a share of the SM's time


def estimate(
    kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float] = COSTS, in_step: bool = False
) -> float:
    """Microseconds for one call. The fit passes arrays as costs, so none may be compared, or changed in place."""
    family, place = kernel.family, _place(kernel, gpu, shape, m, costs, in_step)
    start, *terms = (costs[f"{family.costs.format(shape.quantizes_to)}_{name}"] for name in TERMS)
    times = (_streaming if family.skeleton is STREAMING else _pipelined)(kernel, shape, m, place, terms, costs)

    megabytes = shape.strips * shape.steps * shape.block_bytes / 1e6
    extra = times.extra + (m > kernel.tokens) * megabytes * costs["reread_per_mb"]
    if kernel.follows_small_kernel(shape):
        extra = extra + costs["quantize"] + m * shape.steps * (2 * STEP + family.x_bytes) / 1e6 * costs["dram_per_mb"]
    if in_step and family.skeleton is STREAMING and kernel.ctas_in_registers(shape, hopper=True) < 2:
        extra = extra + costs["half_registers"]
    fetched = (kernel.strips * shape.block_bytes + min(m, kernel.tokens) * family.x_bytes) / 1e3
    throughputs = (place.load * place.steps * one for one in (times.work, fetched * costs["l2_per_kb"]))
    busy = overlapped(*throughputs, times.latency, sharpness=costs["overlap"])
    if splits_last_wave(kernel, gpu, kernel.tiles(shape, m)):
        saved = 1 - 1 / kernel.last_wave_splits
        busy = busy * (1 - saved * (1 - costs["idle_sms"]) / place.rounds)
        extra = extra + costs["second_launch"] + kernel.strips * kernel.tokens / 8 * costs["exchange"] * saved
    dram = megabytes * times.per_mb
    return start + extra + times.stalls * busy + overlapped(dram, busy, sharpness=costs["dram_overlap"])


def _place(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float], in_step: bool) -> Placing:
    family, wave = kernel.family, gpu.clusters[kernel.splits - 1]
    rounds, steps = -(-kernel.tiles(shape, m) // wave), -(-shape.steps // kernel.splits)
    stages, _, residents = footprint(kernel, gpu, shape, m)
    if rounds == 1:  # spread_evenly
        residents = min(residents, kernel.residents if wave * kernel.splits == gpu.sm_count else 1)
    after = in_step or kernel.follows_small_kernel(shape)
    ctas = 1 if family.skeleton.persistent and kernel.parts == 1 else rounds
    crowding = costs["stream_crowding" if family.skeleton is STREAMING else "crowding"]
    # Whether a second streaming CTA's registers fit is an accident of the build, unless it is launched solo.
    may_pile_up = ctas < (max(residents, kernel.residents) if family.skeleton is STREAMING else residents)
    load = rounds + (crowding * (rounds // ctas) if after and may_pile_up else 0)
    return Placing(rounds, min(ctas, residents), steps, stages, ctas >= residents and not after, after, load)


def _streaming(
    kernel: Kernel, shape: Shape, m: int, place: Placing, terms: Sequence[float], costs: Mapping[str, float]
) -> Times:
    family, (step, unit, octet) = kernel.family, terms
    work = kernel.strips * (unit + (not shape.tiled) * costs["plain_unit"] + -(-kernel.tokens // 8) * octet)
    per_wave = costs["wave"]
    if family.quantizes:
        work, per_wave = work + kernel.tokens * costs["fused_token"], per_wave + shape.scales_rows * costs["survey"]
    if family.gathers:
        work, per_wave = work + min(m, kernel.tokens) * costs["gathered_token"], per_wave + costs["gather"]
    extra = place.waves * per_wave + place.rounds * kernel.warps * costs["warp"]
    extra = extra + (place.after_small_kernel and kernel.ctas_in_registers(shape, hopper=True) == 1) * costs["no_room"]
    extra = extra + (place.waves == 1 and place.starts_cold) * costs["stream_cold_start"]
    latency = place.waves * -(-place.steps // kernel.warps) * (step + costs["turn"] * work)
    return Times(work, latency, extra, costs["stream_per_mb"] + (not shape.tiled) * costs["plain_per_mb"])


def _pipelined(
    kernel: Kernel, shape: Shape, m: int, place: Placing, terms: Sequence[float], costs: Mapping[str, float]
) -> Times:
    (step, unit, octet), concurrent = terms, functools.partial(overlapped, sharpness=costs["overlap"])
    units, octets = kernel.strips, -(-kernel.tokens // 8)
    if not kernel.family.swaps:
        units, octets = kernel.tokens // 16, kernel.strips * STRIP // 8
    work, sums = units * concurrent(unit, octets * octet), place.load * units * octets
    ring = place.together * min(place.stages, place.rounds * place.steps) * kernel.strips * shape.block_bytes / 1e5
    extra = ring * costs["quantized_ring"] if place.after_small_kernel else costs["deep_ring"] * ring**2
    extra = extra + kernel.teams * kernel.warps * costs["consumer"] + sums * costs["store"] / kernel.parts
    extra = extra + place.starts_cold * costs["cold_start"] + (place.waves - 1) * costs["tile"]
    if kernel.splits > 1:
        extra = extra + kernel.splits * costs["rank"] + sums * costs["exchange"]
    chain = step + units // kernel.warps * octets * octet * 2  # a warp takes its units in turn
    if kernel.teams > 1:
        extra = extra + costs["team"] + sums * costs["team_exchange"]
        chain = chain * costs["team_chain" if shape.tiled else "plain_team_chain"]
    latency = (
        place.waves * place.steps * concurrent(chain, costs["fetch"] * kernel.teams / (place.stages - kernel.teams))
    )
    per_mb = costs["dram_per_mb"] + (not shape.tiled) * kernel.strips / 16 * costs["tall_per_mb"]
    return Times(work, latency, extra, per_mb, (place.stages == 2 * kernel.teams) * costs["two_stages"] / kernel.teams)
