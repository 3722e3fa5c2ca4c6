"""Picks the two kernels of a block of experts. Both take the same tile of tokens, since they share the rows."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

from qlinear.kernels import plan
from qlinear.kernels.catalog import Gpu, usable_kernels
from qlinear.kernels.families import Kernel, Shape
from qlinear.kernels.heuristic import COSTS, estimate
from qlinear.kernels.tiling import STEP

# Counts of pairs of a token and one of its experts. The choice can change just above each.
BREAKPOINTS = tuple(size << shift for shift in range(1, 17) for size in (2, 3))


class Choice(NamedTuple):
    pairs: int  # the fewest that it serves
    up: Kernel
    down: Kernel


def routable_kernels(gpu: Gpu, shape: Shape) -> dict[int, list[Kernel]]:
    """By their tokens. The count of tiles is not known at launch, so K is not split, and one CTA persists on an SM."""
    by_tokens: dict[int, list[Kernel]] = {}
    for kernel in usable_kernels(gpu, shape).values():
        if kernel.splits == 1 and (kernel.residents == 1 or not kernel.family.skeleton.persistent):
            by_tokens.setdefault(kernel.tokens, []).append(kernel)
    return by_tokens


def token_tiles(pairs: int, experts: int, tokens: int) -> int:
    """As many as uniform routing is expected to fill. An expert's count of pairs is nearly Poisson."""
    mean = pairs / experts
    counts = NormalDist(mean, math.sqrt(mean))
    further = sum(1 - counts.cdf(full + 0.5) for full in range(tokens, int(mean + 4 * counts.stdev) + 1, tokens))
    return min(pairs, math.ceil(experts * (1 - math.exp(-mean) + further)))


@functools.cache
def choose(gpu: Gpu, up: Shape, down: Shape, experts: int) -> tuple[Choice, ...]:
    """The shapes are one expert's. All the tiles are estimated as one tile of tokens on a weight that much wider."""
    kernels = {shape: routable_kernels(gpu, shape) for shape in (up, down)}

    def best(shape: Shape, pairs: int, tokens: int) -> tuple[float, Kernel]:
        tiles = token_tiles(pairs, experts, tokens)

        def time(kernel: Kernel) -> float:
            wide = shape._replace(strips=kernel.tiles(shape, 1) * kernel.strips * tiles)
            # A pipeline fetches whole tiles of x, and a streaming kernel only the real rows.
            own = estimate(kernel, gpu, wide, tokens if kernel.family.skeleton.persistent else -(-pairs // tiles))
            # A quantizer goes over all the rows that any routing could need.
            rows = pairs + min(pairs, experts) * (tokens - 1) if shape.quantizes_to else 0
            return own + rows * shape.steps * (2 * STEP + kernel.family.x_bytes) / 1e6 * COSTS["dram_per_mb"]

        return min(((time(kernel), kernel) for kernel in kernels[shape][tokens]), key=lambda timed: timed[0])

    choices: list[Choice] = []
    for below, pairs in zip((0, *BREAKPOINTS), BREAKPOINTS, strict=False):
        shared = sorted(kernels[up].keys() & kernels[down].keys())
        options = [(best(up, pairs, tokens), best(down, pairs, tokens)) for tokens in shared]
        (_, first), (_, second) = min(options, key=lambda option: option[0][0] + option[1][0])
        if not choices or choices[-1][1:] != (first, second):
            choices.append(Choice(below + 1, first, second))
    return tuple(choices)


def encode(ranges: plan.Ranges) -> str:
    """As a dense plan, with the size of each kernel's tile for the routing to follow."""
    return ";".join(f"{plan.encode([(pairs, kernel)])} {kernel.strips} {kernel.tokens}" for pairs, kernel in ranges)
