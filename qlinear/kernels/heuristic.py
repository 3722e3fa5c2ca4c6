"""Picks a kernel from the GPU, the weight's shape and M, with a small model of where the time goes."""

import functools
from typing import NamedTuple

from qlinear.kernels.catalog import Gpu, Kernel, Shape, usable_kernels
from qlinear.kernels.layout import STEP

# The choice can change just above each of these values of M. The last one's choice holds for any larger M.
BREAKPOINTS = (2, 4, *range(8, 65, 8), *range(96, 513, 32), *range(576, 2049, 64), *range(2176, 8193, 128))


class Costs(NamedTuple):
    """In microseconds; `evals/tune.py` fits them to an H100. A unit is one strip by one step."""

    dram_per_mb: float = 0.33
    l2_per_kb: float = 0.01  # into one SM
    overlap: float = 4.0  # how sharply the slower of two concurrent activities hides the faster
    stream_start: float = 2.0
    stream_step: float = 0.2  # one warp's latency per step
    stream_unit: float = 0.015
    stream_octet: float = 0.005  # per unit, for every 8 tokens
    stream_tile: float = 0.3
    stream_late: float = 0.1  # when the next kernel has no room to prefetch
    wgmma_start: float = 3.0
    wgmma_step: float = 0.15  # one warpgroup's latency per step
    wgmma_unit: float = 0.015
    wgmma_octet: float = 0.004
    wgmma_store: float = 0.004  # per strip, for every 8 tokens
    wgmma_split: float = 0.01  # the same, when the sums cross a cluster
    wgmma_peer: float = 0.05  # per further CTA of a cluster
    wgmma_wave: float = 0.3  # when clusters have to queue
    wgmma_late: float = 0.3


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
    rounds = -(-kernel.tiles(shape, m) // gpu.clusters[kernel.splits - 1])  # tiles on the busiest SM
    steps = -(-shape.steps // kernel.splits)
    fitting = gpu.shared_bytes // kernel.least_shared_bytes(shape, m)
    residents = min(kernel.residents, fitting, kernel.register_residents)

    def concurrent(*times: float) -> float:
        return float(sum(time**costs.overlap for time in times) ** (1 / costs.overlap))

    dram = shape.strips * shape.steps * shape.block_bytes / 1e6 * costs.dram_per_mb
    l2 = rounds * steps * (kernel.strips * shape.block_bytes + min(m, tokens) * STEP * 2) / 1e3 * costs.l2_per_kb
    if kernel.instance.family == "stream":
        work = kernel.strips * (costs.stream_unit + octets * costs.stream_octet)
        turns = -(-rounds // residents) * -(-steps // kernel.warps)
        busy = concurrent(rounds * steps * work, turns * (costs.stream_step + 4 * work), l2) + rounds * costs.stream_tile
        return costs.stream_start + concurrent(dram, busy) + (residents == 1) * costs.stream_late

    # Without a split, one CTA per SM takes its tiles one after another.
    turns = -(-rounds // residents) if kernel.splits > 1 else rounds
    work = kernel.strips * concurrent(costs.wgmma_unit, octets * costs.wgmma_octet)
    busy = steps * concurrent(rounds * work, turns * (costs.wgmma_step + 2 * octets * costs.wgmma_octet), l2 / steps)
    finish = rounds * kernel.strips * octets * (costs.wgmma_split if kernel.splits > 1 else costs.wgmma_store)
    cluster = (kernel.splits - 1) * costs.wgmma_peer + (kernel.splits > 1) * (turns - 1) * costs.wgmma_wave
    return costs.wgmma_start + concurrent(dram, busy) + finish + cluster + (residents == 1) * costs.wgmma_late
