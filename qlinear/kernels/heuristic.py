"""Picks a kernel from the GPU, the weight's shape and M, with a small model of where the time goes."""

import functools
from typing import NamedTuple

from qlinear.kernels.catalog import Gpu, Kernel, Shape, usable_kernels
from qlinear.kernels.layout import STEP

# The choice can change just above each of these values of M. The last one's choice holds for any larger M.
BREAKPOINTS = (2, 4, *range(8, 65, 8), *range(96, 513, 32), *range(576, 2049, 64), *range(2176, 8193, 128))


class Costs(NamedTuple):
    """In microseconds; `evals/tune.py` fits them to an H100. A unit is one strip by one step."""

    dram_per_mb: float = 0.34
    l2_per_kb: float = 0.003  # into one SM
    overlap: float = 2.62  # how sharply the slower of two concurrent activities hides the faster
    cold_start: float = 0.459  # of the weight stream, when the previous kernel left no room to prefetch
    crowding: float = 0.283  # chance that an SM gets two clusters' CTAs while another has none
    stream_start: float = 2.45
    stream_step: float = 0.176  # one warp's latency per step
    stream_unit: float = 0.0121
    stream_octet: float = 0.0118  # per unit, for every 8 tokens
    stream_warp: float = 0.0284  # setting one up, and adding its sums
    wgmma_start: float = 3.16
    wgmma_step: float = 0.175  # one warpgroup's latency per step
    wgmma_unit: float = 0.0292
    wgmma_octet: float = 0.00415
    wgmma_split: float = 0.0151  # per strip and 8 tokens, when the sums cross a cluster
    wgmma_peer: float = 0.0219  # per further CTA of a cluster


COSTS = Costs()


@functools.cache
def choose_kernels(gpu: Gpu, shape: Shape) -> tuple[tuple[int, Kernel], ...]:
    """(smallest M, kernel) pairs, in rising order of M."""
    ranges: list[tuple[int, Kernel]] = []
    for below, m in zip((0, *BREAKPOINTS), BREAKPOINTS, strict=False):
        best = min(contenders(gpu, shape, m), key=lambda kernel: estimate(kernel, gpu, shape, m))
        if not ranges or ranges[-1][1] != best:
            ranges.append((below + 1, best))
    return tuple(ranges)


def contenders(gpu: Gpu, shape: Shape, m: int) -> list[Kernel]:
    """Leaves out the kernels that are too far from the work's shape to be worth estimating, or fitting to."""

    def plausible(kernel: Kernel) -> bool:
        tokens, tiles = kernel.instance.tokens, kernel.tiles(shape, m)
        if tokens >= 2 * m and tokens > 8:
            return False
        if kernel.splits > 1 and tiles > gpu.clusters[kernel.splits - 1] * kernel.residents:
            return False
        reread = gpu.hopper and m > 2 * tokens and tokens < 96
        return not (reread and tiles > 2 * gpu.sm_count)

    return [kernel for kernel in usable_kernels(gpu, shape).values() if plausible(kernel)]


def estimate(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Costs = COSTS) -> float:
    """Microseconds for one call."""
    tokens, octets = kernel.instance.tokens, kernel.instance.tokens // 8
    steps = -(-shape.steps // kernel.splits)
    fitting = gpu.shared_bytes // kernel.least_shared_bytes(shape, m)
    residents = min(kernel.residents, fitting, kernel.register_residents)
    rounds = -(-kernel.tiles(shape, m) // gpu.clusters[kernel.splits - 1])  # tiles on the busiest SM
    # Clusters of more than two cannot cover every SM, so the launcher cannot spread them evenly.
    load = rounds + (costs.crowding if rounds < residents and kernel.splits > 2 else 0)

    def concurrent(*times: float) -> float:
        return float(sum(time**costs.overlap for time in times) ** (1 / costs.overlap))

    dram = shape.strips * shape.steps * shape.block_bytes / 1e6 * costs.dram_per_mb
    l2 = load * steps * (kernel.strips * shape.block_bytes + min(m, tokens) * STEP * 2) / 1e3 * costs.l2_per_kb
    if kernel.instance.family == "stream":
        waves = -(-rounds // residents)
        work = kernel.strips * (costs.stream_unit + octets * costs.stream_octet)
        latency = waves * -(-steps // kernel.warps) * (costs.stream_step + 4 * work)
        busy = concurrent(load * steps * work, latency, l2)
        overhead = costs.stream_start + rounds * kernel.warps * costs.stream_warp
        prefetches = residents > rounds
    else:
        waves = -(-rounds // residents) if kernel.splits > 1 else rounds  # unsplit, one CTA takes tile after tile
        work = kernel.strips * concurrent(costs.wgmma_unit, octets * costs.wgmma_octet)
        latency = waves * steps * (costs.wgmma_step + 2 * octets * costs.wgmma_octet)
        busy = concurrent(load * steps * work, latency, l2)
        exchange = (kernel.splits > 1) * load * kernel.strips * octets * costs.wgmma_split
        overhead = costs.wgmma_start + exchange + (kernel.splits - 1) * costs.wgmma_peer
        prefetches = residents > (rounds if kernel.splits > 1 else 1)
    return overhead + concurrent(dram, busy) + (not prefetches) * costs.cold_start * dram / (dram + busy)
