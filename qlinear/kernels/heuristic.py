"""Picks a kernel from the GPU, the weight's shape and M, with a small model of where the time goes."""

import functools
from collections.abc import Mapping

from qlinear.kernels.catalog import Gpu, Kernel, Shape, usable_kernels
from qlinear.kernels.tiling import STEP, STRIP

# The choice can change just above each of these values of M. The last one's choice holds for any larger M.
BREAKPOINTS = (1, 2, 4, *range(8, 65, 8), *range(96, 513, 32), *range(576, 2049, 64), *range(2176, 8193, 128))

# In microseconds, as `evals/tune.py` fits them to an H100. A unit is 16 rows of a tile by one step. Each family has:
#   start: latency of a call      step: latency of a step      unit: work per unit      octet: the same, per 8 columns
COSTS = {
    "dram_per_mb": 0.34,
    "l2_per_kb": 0.006,  # into one SM
    "overlap": 2.62,  # how sharply the slower of two concurrent activities hides the faster
    "cold_start": 0.459,  # of the weight stream, when the previous kernel left no room to prefetch
    "crowding": 0.283,  # chance that an SM gets two clusters' CTAs while another has none
    "warp": 0.0284,  # setting up one warp of a streaming kernel, and adding its sums
    "exchange": 0.0151,  # per 16 x 8 sums that cross a cluster
    "peer": 0.0219,  # per further CTA of a cluster
    "quantize": 1.3,  # a separate kernel for the activations
    "fused_pair": 0.03,  # quantizing one step of two tokens, in the GEMM
    "fused_token": 0.4,  # finding a token's scale there
    "plain_unit": 0.015,  # what a streaming kernel adds to gather a row-major weight
    "stream_start": 2.45,
    "stream_step": 0.176,
    "stream_unit": 0.0121,
    "stream_octet": 0.0118,
    "wgmma16_start": 3.16,
    "wgmma16_step": 0.175,
    "wgmma16_unit": 0.0292,
    "wgmma16_octet": 0.00415,
    "wgmma8_start": 3.16,
    "wgmma8_step": 0.2,
    "wgmma8_unit": 0.0292,
    "wgmma8_octet": 0.0027,
    "swapped_start": 3.16,
    "swapped_step": 0.15,
    "swapped_unit": 0.012,
    "swapped_octet": 0.0033,
    "unswapped_start": 3.3,
    "unswapped_step": 0.15,
    "unswapped_unit": 0.012,
    "unswapped_octet": 0.0026,
}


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
    kernels = usable_kernels(gpu, shape).values()
    narrowest = {kernel.instance.family: kernel.tokens for kernel in sorted(kernels, key=lambda kernel: -kernel.tokens)}
    widest = max(kernel.tokens for kernel in kernels)

    def plausible(kernel: Kernel) -> bool:
        tiles = kernel.tiles(shape, m)
        if kernel.tokens >= 2 * m and kernel.tokens > narrowest[kernel.instance.family]:
            return False
        if kernel.splits > 1 and tiles > gpu.clusters[kernel.splits - 1] * kernel.residents:
            return False
        rereads_weights = m > 2 * kernel.tokens and 2 * kernel.tokens < min(widest, 192)
        return not (rereads_weights and tiles > 2 * gpu.sm_count)

    return [kernel for kernel in kernels if plausible(kernel)]


def estimate(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float] = COSTS) -> float:
    """Microseconds for one call."""
    family = kernel.instance.family
    start, step, unit, octet = (
        costs[f"{'stream' if family == 'fused' else family}_{name}"] for name in ("start", "step", "unit", "octet")
    )
    units, octets = kernel.strips, kernel.tokens // 8
    if family == "unswapped":
        units, octets = kernel.tokens // 16, kernel.strips * STRIP // 8
    steps = -(-shape.steps // kernel.splits)
    fitting = gpu.shared_bytes // kernel.least_shared_bytes(shape, m)
    residents = min(kernel.residents, fitting, kernel.register_residents)
    rounds = -(-kernel.tiles(shape, m) // gpu.clusters[kernel.splits - 1])  # tiles on the busiest SM
    # Clusters of more than two cannot cover every SM, so the launcher cannot spread them evenly.
    load = rounds + (costs["crowding"] if rounds < residents and kernel.splits > 2 else 0)

    def concurrent(*times: float) -> float:
        return float(sum(time ** costs["overlap"] for time in times) ** (1 / costs["overlap"]))

    if kernel.instance.streams:
        unit += (not shape.tiled) * costs["plain_unit"]
        work = units * (unit + octets * octet) + (family == "fused") * -(-min(m, 8) // 2) * costs["fused_pair"]
        latency = -(-rounds // residents) * -(-steps // kernel.warps) * (step + 4 * work)
        overhead = start + rounds * kernel.warps * costs["warp"]
        overhead += (family == "fused") * rounds * min(m, 8) * costs["fused_token"]
        prefetches = residents > rounds
    else:
        work = units * concurrent(unit, octets * octet)
        waves = -(-rounds // residents) if kernel.splits > 1 else rounds  # unsplit, one CTA takes tile after tile
        latency = waves * steps * (step + 2 * octets * octet)
        exchange = (kernel.splits > 1) * load * units * octets * costs["exchange"]
        overhead = start + exchange + (kernel.splits - 1) * costs["peer"]
        prefetches = residents > (rounds if kernel.splits > 1 else 1)
    if family != "fused" and "fused" in shape.families:
        overhead += costs["quantize"] + m * shape.steps * (2 * STEP + kernel.x_bytes) / 1e6 * costs["dram_per_mb"]

    dram = shape.strips * shape.steps * shape.block_bytes / 1e6 * costs["dram_per_mb"]
    fetched = kernel.strips * shape.block_bytes + min(m, kernel.tokens) * kernel.x_bytes
    busy = concurrent(load * steps * work, latency, load * steps * fetched / 1e3 * costs["l2_per_kb"])
    return overhead + concurrent(dram, busy) + (not prefetches) * costs["cold_start"] * dram / (dram + busy)
