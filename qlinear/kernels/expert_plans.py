"""Picks the kernel for one projection of a block of experts, from the tiles that uniform routing would fill."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

from qlinear.kernels import plan, portable_costs
from qlinear.kernels.catalog import Gpu, footprint, shape_of, usable_kernels
from qlinear.kernels.cost_terms import TERMS, named_terms, overlapped
from qlinear.kernels.families import LOCKSTEP, Kernel, Shape
from qlinear.kernels.invariance import best_order
from qlinear.kernels.layout import Layout
from qlinear.kernels.tiling import STRIP

# Counts of pairs of a token and one of its experts. The choice can change just above each.
BREAKPOINTS = (1, 2, 3, *(size << shift for shift in range(16) for size in (4, 5, 6, 7)))
USUAL_PAIRS = (8, 64, 256, 1024, 4096, 32768)

OUTBOX_ROWS = 32  # which a wide tile may write at a time, so an expert's rows must start at a multiple of it

# In microseconds, as `evals/tune_experts.py` fits them. A family's terms are those of the dense heuristic.
FAMILY_COSTS = {
    "stream": (0.00968, 0.821, 0.012, 0.0115),
    "stream8": (0.00993, 1.12, 0.00598, 0.00598),
    "wgmma16": (1.35, 0.262, 0.0314, 0.00487),
    "wgmma8_e4m3": (0.45, 0.216, 0.0283, 0.00274),
    "wgmma8_int8": (0.485, 0.15, 0.027, 0.00288),
    "swapped": (0.705, 0.0327, 0.0548, 0.00431),
    "unswapped": (1.4, 0.119, 0.0002, 0.00289),
}
COSTS = {
    "dram_per_mb": 0.0922,
    "plain_per_mb": 0.08,  # what a streaming kernel adds to gather a row-major weight
    "reread_per_mb": 0.0428,  # of weights that several tiles of tokens read
    "l2_per_kb": 0.0134,  # into one SM
    "overlap": 3.72,  # how sharply the slower of an SM's concurrent activities hides the faster
    "dram_overlap": 5.31,  # the same, between the SMs and memory
    "tile": 0.694,  # a persistent CTA's pause between tiles
    "store": 0.0279,  # per 16 x 8 sums
    "outbox": 0.00781,  # the same through an outbox
    "ring": 0.938,  # the latency of a load, which a ring's stages share
    "cold_start": 0.217,  # when the kernel before left no room to prefetch
    "crowding": 0.469,  # chance that a grid of one wave puts two CTAs on an SM, where two fit
    "pairing": 0.245,  # chance that two CTAs which both have a last tile to do share an SM
    "rank": 0.19,  # each CTA of a cluster
    "cta": 1.44,  # starting a streaming CTA
    "warp": 0.0494,  # and each of its warps
    "quantized_stream": 2.71,  # what a streaming kernel adds where activations are quantized
    "idle_cta": 0.00293,  # one that finds no tile
} | named_terms(FAMILY_COSTS)
# The two direct launches against five: what they save, and what a megabyte costs either way.
DIRECT_SAVING, MOST_DIRECT_PAIRS = 6.0, 128
SORTED_PER_MB, DIRECT_PER_MB = 0.245, {8: 0.255, 4: 0.275, "quantizing": 0.36}  # by the bits of a code


class Outline(NamedTuple):
    """One expert's share of a joined weight, as far as the choice of kernels depends on it."""

    layout: Layout
    width: int
    has_order: bool

    def shape(self, gpu: Gpu) -> Shape:
        return shape_of(self.layout, self.width, gpu)

    @property
    def can_run_directly(self) -> bool:
        return bool(self.layout.tiled) and not self.has_order and not self.layout.is_static


class Load(NamedTuple):
    """One projection's work."""

    shape: Shape  # of one expert
    experts: int
    pairs: int

    @property
    def touched(self) -> float:
        """A token's experts all differ, so the first few pairs touch as many."""
        distinct = min(self.pairs, max(2, min(8, self.experts // 4)), self.experts)
        return self.experts * (1 - math.pow(1 - distinct / self.experts, self.pairs / distinct))

    def token_tiles(self, tokens: int) -> float:
        """An expert's count of pairs is nearly Poisson."""
        return min(self.pairs, self.touched + self.experts * _further_tiles(self.pairs / self.experts, tokens))

    def most_tiles(self, kernel: Kernel) -> int:
        padded = self.pairs + min(self.pairs, self.experts) * (kernel.tokens - 1)
        return padded // kernel.tokens * kernel.tiles(self.shape, 1)


@functools.lru_cache(maxsize=4096)
def _further_tiles(mean: float, tokens: int) -> float:
    counts = NormalDist(mean, math.sqrt(mean))
    if counts.stdev > tokens:
        return mean / tokens - 0.5
    surely = max(0, int(mean - 4 * counts.stdev) // tokens)
    doubtful = range((surely + 1) * tokens, int(mean + 4 * counts.stdev) + 1, tokens)
    return surely + sum(1 - counts.cdf(full + 0.5) for full in doubtful)


def routable_kernels(gpu: Gpu, shape: Shape) -> list[Kernel]:
    """One that quantizes x itself would not know each expert's static range, and no wave is known to be the last.
    Experts have tiles enough without teams."""
    kernels = usable_kernels(gpu, shape).values()
    return [
        kernel for kernel in kernels if kernel.last_wave_splits == kernel.teams == 1 and not kernel.family.quantizes
    ]


def contenders(gpu: Gpu, load: Load) -> list[Kernel]:
    """Leaves out the kernels that are too far from the work's shape to be worth estimating, or fitting to."""
    kernels, mean = routable_kernels(gpu, load.shape), load.pairs / load.experts
    sizes = sorted({kernel.tokens for kernel in kernels})
    least, most = min(mean / 3, 64, sizes[-1]), max(4 * mean + 4, sizes[0])
    return [
        kernel
        for kernel in kernels
        if least <= kernel.tokens
        and kernel.granule * (1 + (kernel.granule < kernel.tokens)) <= most
        and (kernel.splits == 1 or load.most_tiles(kernel) <= gpu.clusters[kernel.splits - 1] * kernel.residents)
    ]


def estimate(kernel: Kernel, gpu: Gpu, load: Load, costs: Mapping[str, float] = COSTS) -> float:
    """Microseconds. The fit passes arrays as costs, so none may be compared, or changed in place."""
    shape, family = load.shape, kernel.family
    start, step, unit, octet = (costs[f"{family.costs.format(shape.quantizes_to)}_{name}"] for name in TERMS)
    units, octets = kernel.strips, kernel.tokens / 8
    if not family.swaps:
        units, octets = kernel.tokens // 16, kernel.strips * STRIP // 8
    token_tiles, steps, rows = load.token_tiles(kernel.tokens), -(-shape.steps // kernel.splits), float(kernel.tokens)
    if kernel.granule < kernel.tokens:
        rows = kernel.granule * load.token_tiles(kernel.granule) / token_tiles
        octets = max(rows, 2 * kernel.granule) / 8
    tiles = token_tiles * kernel.tiles(shape, 1)
    # Tiles on the busiest SM, over routings a little lighter and heavier than the usual one.
    spread = min(0.15, 0.6 / math.sqrt(token_tiles)) if load.pairs > token_tiles + 0.01 else 0
    counts = [tiles * (1 + spread * shift) / gpu.clusters[kernel.splits - 1] for shift in (-1, -0.5, 0, 0.5, 1)]
    stages, _, residents = footprint(kernel, gpu, shape, kernel.tokens)
    together = min(residents, kernel.residents) if family.skeleton.persistent else residents
    rounds, turns = (sum(math.ceil(count / share - 1e-6) for count in counts) / len(counts) for share in (1, together))
    cold = (rounds >= together) * costs["cold_start"]
    if load.most_tiles(kernel) * kernel.splits <= gpu.sm_count and min(residents, kernel.residents) > 1:
        rounds = rounds + costs["crowding"]
    elif family.skeleton.persistent and rounds > together:
        rounds = rounds + (together * turns - rounds) * costs["pairing"]

    concurrent = functools.partial(overlapped, sharpness=costs["overlap"])
    per_mb = costs["dram_per_mb"]
    if family.skeleton.persistent:
        work = units * concurrent(unit, octets * octet)
        chain = concurrent(step + units // kernel.warps * octets * octet * 2, costs["ring"] / (stages - 1))
        latency = steps * chain + costs["tile"]
        stores = kernel.strips * kernel.tokens / 8 * costs["outbox" if kernel.uses_outbox else "store"]
        extra = (kernel.splits > 1) * kernel.splits * costs["rank"]
    else:
        work, stores, rows = units * (unit + octets * octet), 0.0, min(rows, round(load.pairs / token_tiles))
        chain = concurrent(step + 4 * work, costs["ring"] / (stages - 1))
        latency = -(-steps // kernel.warps) * chain + costs["cta"] + kernel.warps * costs["warp"]
        per_mb = per_mb + (not shape.tiled) * costs["plain_per_mb"]
        extra = (load.most_tiles(kernel) - tiles) * costs["idle_cta"]
        extra = extra + (shape.quantizes_to is not None) * costs["quantized_stream"]

    fetched = rounds * steps * (kernel.strips * shape.block_bytes + rows * family.x_bytes)
    busy = concurrent(rounds * steps * work, turns * latency, fetched / 1e3 * costs["l2_per_kb"]) + turns * stores
    megabytes = shape.strips * shape.steps * shape.block_bytes / 1e6
    dram = megabytes * (load.touched * per_mb + (token_tiles - load.touched) * costs["reread_per_mb"])
    return start + extra + cold + concurrent(dram, busy, sharpness=costs["dram_overlap"])


def _portable_estimate(kernel: Kernel, gpu: Gpu, load: Load) -> float:
    token_tiles = load.token_tiles(kernel.tokens)
    tiles, rows = token_tiles * kernel.tiles(load.shape, 1), min(kernel.tokens, load.pairs / token_tiles)
    return portable_costs.estimate_tiles(kernel, gpu, load.shape, tiles, rows, load.touched)


@functools.cache
def choose_kernels(gpu: Gpu, shape: Shape, experts: int, invariant: bool = False) -> tuple[tuple[int, Kernel], ...]:
    """(fewest pairs, kernel), in rising order of pairs. `shape` is one expert's."""
    kernels = routable_kernels(gpu, shape)
    is_portable = not gpu.hopper or any(kernel.family.skeleton is LOCKSTEP for kernel in kernels)

    def time(kernel: Kernel, pairs: int) -> float:
        return (_portable_estimate if is_portable else estimate)(kernel, gpu, Load(shape, experts, pairs))

    if invariant:  # the worst routing has too many tiles to split K
        order = best_order((kernel for kernel in kernels if kernel.splits == 1), USUAL_PAIRS, time)
        kernels = [kernel for kernel in kernels if kernel.order == order]

    def best_for(pairs: int) -> Kernel:
        candidates = kernels if invariant else contenders(gpu, Load(shape, experts, pairs))
        return min(candidates, key=lambda kernel: time(kernel, pairs))

    return plan.tabulate(BREAKPOINTS, best_for)


def most_direct_pairs(gpu: Gpu, outlines: Sequence[Outline], experts: int, invariant: bool) -> int:
    """Up to which the two launches of csrc/experts/direct.h beat five, though they read an expert for every pair."""
    if invariant or len(outlines) != 2 or not all(one.can_run_directly for one in outlines) or outlines[0].layout.k % 8:
        return 0
    up, down = outlines

    def saving(outline: Outline, pairs: int) -> float:
        shape = outline.shape(gpu)
        direct = pairs * DIRECT_PER_MB["quantizing" if shape.quantizes_to else outline.layout.weights.bits]
        by_tiles = Load(shape, experts, pairs).touched * SORTED_PER_MB * (1 + 1 / shape.steps)  # a tile costs a step
        return shape.strips * shape.steps * shape.block_bytes / 1e6 * (by_tiles - direct)

    def pays(pairs: int) -> bool:
        return DIRECT_SAVING + saving(up, pairs) + saving(down, pairs) > 0

    return max(itertools.takewhile(pays, range(1, MOST_DIRECT_PAIRS + 1)), default=0)


def kernel_names(gpu: Gpu, outlines: Sequence[Outline], experts: int, pairs: int, invariant: bool = False) -> list[str]:
    if pairs <= most_direct_pairs(gpu, outlines, experts, invariant):
        return ["direct"] * len(outlines)
    return [plan.look_up(choose_kernels(gpu, one.shape(gpu), experts, invariant), pairs).name for one in outlines]


def encode(ranges: plan.Ranges) -> str:
    """As a dense plan, with what the routing must know of each kernel's tiles."""
    tiles = [(one.strips, one.tokens, one.granule, OUTBOX_ROWS if one.tokens >= 128 else 1) for _, one in ranges]
    return ";".join(
        " ".join(map(str, (plan.encode([entry]), *tile))) for entry, tile in zip(ranges, tiles, strict=True)
    )
