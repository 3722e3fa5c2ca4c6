"""Where the time goes in the sm_90a code, whose kernels start during the one before."""

import functools
from collections.abc import Mapping

from qlinear.kernels.catalog import Gpu, footprint
from qlinear.kernels.cost_terms import TERMS, named_terms, overlapped
from qlinear.kernels.families import STREAMING, Kernel, Shape
from qlinear.kernels.tiling import STEP, STRIP

# In microseconds, as `evals/tune.py` fits them to an H100. Each family has the latency of a call and of a step, the
# work for a unit (16 rows of a tile by one step), and the same for each 8 columns.
FAMILY_COSTS = {
    "stream": (0.00961, 0.283, 0.0127, 0.0138),
    "wgmma16": (1.64, 0.168, 0.0236, 0.00208),
    "wgmma8_e4m3": (1.31, 0.15, 0.023, 0.00126),
    "wgmma8_int8": (1.28, 0.134, 0.0135, 0.00179),
    "swapped": (1.15, 0.0391, 0.0286, 0.0042),
    "unswapped": (1.34, 0.13, 0.0002, 0.00182),
}
COSTS = {
    "dram_per_mb": 0.237,
    "plain_per_mb": 0.0883,  # what a streaming kernel adds to gather a row-major weight
    "l2_per_kb": 0.00404,  # into one SM
    "reread_per_mb": 0.0449,  # of weights that several tiles of tokens read, and so must stay in L2
    "overlap": 1.53,  # how sharply the slower of an SM's concurrent activities hides the faster
    "dram_overlap": 2.94,  # the same, between the SMs and memory
    "cold_start": 0.334,  # of the weight stream, when the previous kernel left no room to prefetch
    "crowding": 0.664,  # chance that the quantizer's CTAs push two of ours onto one SM
    "deep_ring": 0.572,  # of a ring of 100 kB per SM, without a quantizer before it; it grows with the square
    "quantized_ring": 0.79,  # the same after a quantizer, where it grows in proportion
    "two_stages": 0.26,  # share of its time that a Hopper kernel stalls with so short a ring
    "consumer": 0.00642,  # setting up one warp of a Hopper kernel
    "store": 0.0178,  # per 16 x 8 sums
    "exchange": 0.0295,  # and what they add by crossing a cluster
    "rank": 0.104,  # launching each CTA of a cluster, and waiting for it
    "warp": 0.0458,  # setting up one warp of a streaming kernel, and adding its sums
    "stage": 0.522,  # filling one stage of its rings
    "wave": 0.682,  # replacing its CTAs with the next
    "quantize": 0.576,  # a separate kernel for the activations
    "quantize_warp": 0.0243,  # which starts later, the less room a streaming kernel's warps leave it
    "fused_piece": 0.475,  # the latency of quantizing two steps of a token in the GEMM instead
    "fused_warp": 0.0263,  # and the work of it
    # These two are set from an H200's times.
    "second_launch": 3.0,  # for a last wave that splits K
    "idle_sms": 0.1,  # share of that split's saving that is lost, since idle SMs leave power to the others
} | named_terms(FAMILY_COSTS)
# In a decode step of `accelerate`, a small kernel runs before each layer. Memory idles meanwhile, unless a ring is
# being filled, and a streaming kernel fills only one stage that early.
CHAINED_COSTS = COSTS | {"stream_start": 2.0}


def splits_last_wave(kernel: Kernel, gpu: Gpu, tiles: int) -> bool:
    """As csrc/sm90/pipeline.cuh decides."""
    splits = kernel.last_wave_splits
    return splits > 1 and tiles > gpu.sm_count and 0 < tiles % gpu.sm_count <= gpu.clusters[splits - 1]


def estimate(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float] = COSTS) -> float:
    """Microseconds for one call. The fit passes arrays as costs, so none may be compared, or changed in place."""
    family = kernel.family
    prefix = family.costs.format(shape.quantizes_to)
    start, step, unit, octet = (costs[f"{prefix}_{name}"] for name in TERMS)
    units, octets, tokens = kernel.strips, -(-kernel.tokens // 8), min(m, kernel.tokens)
    if not family.swaps:
        units, octets = kernel.tokens // 16, kernel.strips * STRIP // 8
    steps = -(-shape.steps // kernel.splits)
    wave = gpu.clusters[kernel.splits - 1]
    rounds = -(-kernel.tiles(shape, m) // wave)  # tiles on the busiest SM
    stages, _, residents = footprint(kernel, gpu, shape, m)
    if rounds == 1:  # spread_evenly
        residents = min(residents, kernel.residents if wave * kernel.splits == gpu.sm_count else 1)
    after_quantizer = (shape.quantizes_to is not None and not family.quantizes) or shape.has_order  # or the gather
    ctas = 1 if family.skeleton.persistent and kernel.splits == 1 else rounds
    together, prefetches = min(ctas, residents), ctas < residents
    waves = -(-rounds // together)
    load = rounds + (costs["crowding"] * (rounds // ctas) if after_quantizer and prefetches else 0)
    per_mb, ring_steps, stalls = costs["dram_per_mb"], stages, 0.0

    concurrent = functools.partial(overlapped, sharpness=costs["overlap"])

    if family.skeleton is STREAMING:
        work = units * (unit + octets * octet)
        per_cta = kernel.warps * (costs["warp"] + after_quantizer * costs["quantize_warp"])
        if family.quantizes:
            pieces = tokens * -(-steps // (2 * kernel.warps))
            per_cta = per_cta + pieces * concurrent(costs["fused_piece"], kernel.warps * costs["fused_warp"])
        extra = rounds * per_cta + stages * costs["stage"] + (waves - 1) * costs["wave"]
        per_mb, ring_steps = per_mb + (not shape.tiled) * costs["plain_per_mb"], stages * kernel.warps
        latency = waves * -(-steps // kernel.warps) * (step + 4 * work)
    else:
        work = units * concurrent(unit, octets * octet)
        extra = kernel.warps * costs["consumer"] + load * units * octets * costs["store"] / kernel.splits
        if kernel.splits > 1:
            extra = extra + kernel.splits * costs["rank"] + load * units * octets * costs["exchange"]
        stalls = (stages == 2) * costs["two_stages"]
        chain = step + units // kernel.warps * octets * octet * 2  # a warp takes its units in turn
        latency = waves * steps * concurrent(chain, work / stages)

    weight_bytes = kernel.strips * shape.block_bytes  # of a stage
    ring = together * min(ring_steps, rounds * steps) * weight_bytes / 1e5
    if after_quantizer:
        moved = m * shape.steps * (2 * STEP + family.x_bytes)
        extra = extra + costs["quantize"] + moved / 1e6 * costs["dram_per_mb"] + ring * costs["quantized_ring"]
    else:
        extra = extra + costs["deep_ring"] * ring**2

    megabytes = shape.strips * shape.steps * shape.block_bytes / 1e6
    extra = extra + (m > kernel.tokens) * megabytes * costs["reread_per_mb"]
    dram = megabytes * per_mb
    fetched = load * steps * (weight_bytes + tokens * family.x_bytes)
    busy = concurrent(load * steps * work, latency, fetched / 1e3 * costs["l2_per_kb"])
    if splits_last_wave(kernel, gpu, kernel.tiles(shape, m)):
        busy = busy * (1 - (1 - 1 / kernel.last_wave_splits) * (1 - costs["idle_sms"]) / rounds)
        extra = extra + costs["second_launch"] + units * octets * costs["exchange"] * (1 - 1 / kernel.last_wave_splits)
    cold = (not prefetches) * costs["cold_start"] * dram / (dram + busy)
    return start + extra + cold + stalls * busy + concurrent(dram, busy, sharpness=costs["dram_overlap"])
