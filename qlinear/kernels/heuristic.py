"""Picks a kernel from the GPU, the weight's shape and M, with a small model of where the time goes."""

import functools
from collections.abc import Mapping

from qlinear.kernels.catalog import Gpu, Kernel, Shape, usable_kernels
from qlinear.kernels.layout import TYPE_NAMES, Type
from qlinear.kernels.tiling import STEP, STRIP

# The choice can change just above each of these values of M. The last one's choice holds for any larger M.
BREAKPOINTS = (1, 2, 4, *range(8, 65, 8), *range(96, 513, 32), *range(576, 2049, 64), *range(2176, 8193, 128))

# In microseconds, as `evals/tune.py` fits them to an H100. A unit is 16 rows of a tile by one step. Each family has:
#   start: latency of a call      step: latency of a step      unit: work per unit      octet: the same, per 8 columns
COSTS = {
    "dram_per_mb": 0.232,
    "l2_per_kb": 0.00511,  # into one SM
    "overlap": 2.39,  # how sharply the slower of two concurrent activities hides the faster
    "cold_start": 0.607,  # of the weight stream, when the previous kernel left no room to prefetch
    "crowding": 0.518,  # chance that the quantizer's CTAs push two of ours onto one SM
    "fetch": 0.607,  # from freeing a stage to having it filled again
    "warp": 0.065,  # setting up one warp of a streaming kernel, and adding its sums
    "stream_per_mb": 0.0045,  # what a streaming kernel's small copies add
    "plain_per_mb": 0.0757,  # and what it adds to gather a row-major weight
    "store": 0.0139,  # per 16 x 8 sums
    "exchange": 0.0301,  # and what they add by crossing a cluster
    "split": 0.244,  # launching a cluster and waiting for it
    "quantize": 0.822,  # a separate kernel for the activations
    "quantize_warp": 0.039,  # which starts later, the less room a streaming kernel's warps leave it
    "fused": 0.37,  # finding the scales in the GEMM instead
    "fused_piece": 0.393,  # the latency there of quantizing two steps of a token
    "fused_warp": 0.0198,  # and the work of it
    "stream_start": 0.698,
    "stream_step": 0.589,
    "stream_unit": 0.0185,
    "stream_octet": 0.0164,
    "wgmma16_start": 1.94,
    "wgmma16_step": 0.215,
    "wgmma16_unit": 0.0415,
    "wgmma16_octet": 0.00278,
    "wgmma8_e4m3_start": 1.6,
    "wgmma8_e4m3_step": 0.151,
    "wgmma8_e4m3_unit": 0.0347,
    "wgmma8_e4m3_octet": 0.00194,
    "wgmma8_int8_start": 1.63,
    "wgmma8_int8_step": 0.0928,
    "wgmma8_int8_unit": 0.027,
    "wgmma8_int8_octet": 0.00247,
    "swapped_start": 1.63,
    "swapped_step": 0.0325,
    "swapped_unit": 0.0341,
    "swapped_octet": 0.00549,
    "unswapped_start": 1.53,
    "unswapped_step": 0.136,
    "unswapped_unit": 0.000585,
    "unswapped_octet": 0.00248,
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
    """Microseconds for one call. The fit passes arrays as costs, so none may be compared, or changed in place."""
    family = kernel.instance.family
    prefix = {"fused": "stream", "wgmma8": f"wgmma8_{TYPE_NAMES[shape.quantizes_to]}"}.get(family, family)
    start, step, unit, octet = (costs[f"{prefix}_{name}"] for name in ("start", "step", "unit", "octet"))
    units, octets, tokens = kernel.strips, -(-kernel.tokens // 8), min(m, kernel.tokens)
    if family == "unswapped":
        units, octets = kernel.tokens // 16, kernel.strips * STRIP // 8
    steps = -(-shape.steps // kernel.splits)
    rounds = -(-kernel.tiles(shape, m) // gpu.clusters[kernel.splits - 1])  # tiles on the busiest SM
    stages, _, residents = kernel.footprint(gpu, shape, m)
    if rounds == 1:  # spread_evenly
        residents = min(residents, kernel.residents)
    after_quantizer = shape.quantizes_to != Type.NONE and family != "fused"
    load = rounds + (costs["crowding"] if after_quantizer and rounds < residents else 0)
    waves, prefetches = -(-rounds // residents), rounds < residents
    per_mb, extra = costs["dram_per_mb"], 0.0

    def concurrent(*times: float) -> float:
        return sum(time ** costs["overlap"] for time in times) ** (1 / costs["overlap"])  # type: ignore[no-any-return]

    if kernel.instance.streams:
        work = units * (unit + octets * octet)
        extra += rounds * kernel.warps * (costs["warp"] + after_quantizer * costs["quantize_warp"])
        per_mb = per_mb + costs["stream_per_mb"] + (not shape.tiled) * costs["plain_per_mb"]
        if family == "fused":
            pieces = tokens * -(-steps // (2 * kernel.warps))
            extra += rounds * (
                costs["fused"] + pieces * concurrent(costs["fused_piece"], kernel.warps * costs["fused_warp"])
            )
        latency = waves * -(-steps // kernel.warps) * (step + 4 * work)
    else:
        work = units * concurrent(unit, octets * octet)
        extra += load * units * octets * costs["store"] / kernel.splits
        if kernel.splits > 1:
            extra += costs["split"] + load * units * octets * costs["exchange"]
        else:  # one CTA takes tile after tile
            waves, prefetches = rounds, residents > 1
        latency = waves * steps * concurrent(step + 2 * octets * octet, (costs["fetch"] + work) / stages)
    if after_quantizer:
        extra += costs["quantize"] + m * shape.steps * (2 * STEP + kernel.instance.x_bytes) / 1e6 * costs["dram_per_mb"]

    dram = shape.strips * shape.steps * shape.block_bytes / 1e6 * per_mb
    fetched = kernel.strips * shape.block_bytes + tokens * kernel.instance.x_bytes
    busy = concurrent(load * steps * work, latency, load * steps * fetched / 1e3 * costs["l2_per_kb"])
    return start + extra + concurrent(dram, busy) + (not prefetches) * costs["cold_start"] * dram / (dram + busy)
