"""Where the time goes without Hopper's own instructions: in the mma.sync kernels, and in expanding a weight."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from qlinear.kernels.catalog import Gpu, footprint
from qlinear.kernels.cost_terms import TERMS, named_terms, overlapped
from qlinear.kernels.families import LOCKSTEP, Kernel, Shape
from qlinear.kernels.tiling import STEP, STRIP

MOST_EXPANDED_BYTES = 128 << 20  # as in csrc/ops/expanded.h
GRANULE = 32  # a wide tile skips absent tokens in runs of this many

# In microseconds, as `evals/tune.py` fits them to this code on an H200. Each family has the latency of a call and of a
# step, the work of converting a unit (a strip by a step), and that of multiplying it by 8 tokens.
FAMILY_COSTS = {
    "stream": (1.45, 0.308, 0.0186, 0.00441),
    "fused": (2.43, 0.301, 0.0163, 0.00441),
    "stream8": (0.847, 0.318, 0.0222, 0.003),
    "mma16": (1.9, 0.0997, 0.034, 0.007),
    "widened": (0.49, 0.0309, 0.0493, 0.00832),
    "mma8": (2.52, 0.127, 0.00344, 0.00562),
}
COSTS = {
    "dram_per_mb": 0.204,
    "plain_per_mb": 0.00349,  # what a streaming kernel adds to gather a row-major weight
    "l2_per_kb": 0.0136,  # into one SM
    "ring": 0.0421,  # the latency of a load, which a ring's stages share
    "read": 0.00794,  # a lockstep warp's loads of 8 tokens' step
    "overlap": 3.73,  # how sharply the slower of an SM's concurrent activities hides the faster
    "dram_overlap": 2.52,  # the same, between the SMs and memory
    "wave": 1.54,  # replacing an SM's CTAs with the next
    "store": 0.00293,  # per 16 x 8 sums
    "warp": 0.0192,  # setting up one warp of a streaming kernel, and adding its sums
    "quantize": 2.16,  # a separate kernel for the activations
    "fused_token": 0.0021,  # quantizing a token's step in the GEMM instead, or gathering it into act-order
    "survey": 0.102,  # and first reading whole rows
    "library_start": 4.78,  # expanding some rows, and a library's product with them
    "library_tile": 0.289,  # a step of 128 tokens by 64 channels there
    "expand_per_mb": 0.201,
} | named_terms(FAMILY_COSTS)


class Pace(NamedTuple):
    """How many times as long as on an H200 these take."""

    cycle: float
    mma: float  # in cycles
    library: float  # a tile of its product on one SM; infinite where the tensor cores hold it to our kernels' speed
    memory: float


# By compute capability, as estimates for each generation's usual cards. Only Hopper was measured.
PACES = {
    (8, 0): Pace(1.4, 1.0, 2.6, 2.4),
    (8, 6): Pace(1.15, 4.0, math.inf, 6.0),
    (8, 9): Pace(0.8, 4.0, math.inf, 5.0),
    (9, 0): Pace(1.0, 1.0, 1.0, 1.0),
    (10, 0): Pace(1.0, 1.0, 0.55, 0.6),
    (12, 0): Pace(0.8, 4.0, math.inf, 2.7),
}


def pace_of(gpu: Gpu) -> Pace:
    return PACES[max(capability for capability in PACES if capability <= gpu.capability)]


def estimate(kernel: Kernel, gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float] = COSTS) -> float:
    """Microseconds for one call. The fit passes arrays as costs, so none may be compared, or changed in place."""
    time = estimate_tiles(kernel, gpu, shape, kernel.tiles(shape, m), m / -(-m // kernel.tokens), 1, costs)
    family, rounds = kernel.family, -(-kernel.tiles(shape, m) // gpu.sm_count)
    if family.quantizes or family.gathers:
        survey = (family.gathers or shape.scales_rows) * costs["survey"]
        time = time + rounds * (kernel.tokens * shape.steps * costs["fused_token"] + survey)
    if not kernel.follows_small_kernel(shape):
        return time
    megabytes = m * shape.steps * (2 * STEP + family.x_bytes) / 1e6
    return time + costs["quantize"] + megabytes * costs["dram_per_mb"] * pace_of(gpu).memory


def estimate_tiles(
    kernel: Kernel,
    gpu: Gpu,
    shape: Shape,
    tiles: float,
    rows: float,
    weights: float,
    costs: Mapping[str, float] = COSTS,
) -> float:
    """For `tiles` of `rows` real tokens each, which between them read this many weights of that shape."""
    pace, family = pace_of(gpu), kernel.family
    start, step, unit, octet = (costs[f"{family.costs}_{name}"] for name in TERMS)
    stages, _, residents = footprint(kernel, gpu, shape, kernel.tokens)
    rounds = -(-tiles // gpu.sm_count)  # tiles on the busiest SM
    waves = -(-rounds // max(1, residents))
    octets, per_mb = -(-kernel.tokens // 8), costs["dram_per_mb"]
    if family.skeleton is LOCKSTEP and kernel.strips // kernel.warps * octets > 8:
        octets = min(octets, int(-(-rows // GRANULE)) * GRANULE // 8)
    work = kernel.strips * (unit + octets * octet * pace.mma)
    if family.skeleton is LOCKSTEP:
        reads = kernel.warps * octets * costs["read"] * family.x_bytes / 256
        work = overlapped(work, reads, sharpness=costs["overlap"])
        turns, chain = shape.steps, step + 4 * work / kernel.warps
        ending = rounds * kernel.strips * octets * costs["store"]
    else:
        turns, chain = -(-shape.steps // kernel.warps), step + 4 * work
        ending, per_mb = rounds * kernel.warps * costs["warp"], per_mb + (not shape.tiled) * costs["plain_per_mb"]

    latency = waves * turns * overlapped(chain, costs["ring"] / (stages - 1), sharpness=costs["overlap"])
    fetched = rounds * shape.steps * (kernel.strips * shape.block_bytes + rows * family.x_bytes) / 1e3
    busy = overlapped(rounds * shape.steps * work, latency, fetched * costs["l2_per_kb"], sharpness=costs["overlap"])
    dram = weights * shape.strips * shape.steps * shape.block_bytes / 1e6 * per_mb * pace.memory
    return (
        start
        + ending
        + (waves - 1) * costs["wave"]
        + overlapped(dram, busy * pace.cycle, sharpness=costs["dram_overlap"])
    )


def estimate_expanded(gpu: Gpu, shape: Shape, m: int, costs: Mapping[str, float] = COSTS) -> float:
    pace, blocks = pace_of(gpu), shape.strips * shape.steps
    parts = -(-blocks * 2 * STRIP * STEP // MOST_EXPANDED_BYTES)
    rounds = -(-m // 128) * -(-shape.strips // 4) / gpu.sm_count + parts / 2
    moved = blocks * (shape.block_bytes + 2 * STRIP * STEP) / 1e6 * costs["expand_per_mb"] * pace.memory
    product = rounds * shape.steps * costs["library_tile"] * pace.library
    reread = blocks * 2 * STRIP * STEP / 1e6 * costs["dram_per_mb"] * pace.memory
    return parts * costs["library_start"] + moved + overlapped(product, reread, sharpness=costs["dram_overlap"])
