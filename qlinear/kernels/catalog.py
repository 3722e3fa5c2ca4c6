"""The kernels that a layer can run on a GPU: every instance, in every launch shape that fits."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qlinear.kernels.instances import INSTANCES, Instance
from qlinear.kernels.layout import STEP, STRIP

SPLITS = (1, 2, 3, 4, 6, 8)
WIDEST_SPLIT_TILE = 128  # tokens; a wider tile's sums leave no room for the pipeline


class Gpu(NamedTuple):
    sm_count: int
    shared_bytes: int  # the most that one CTA may use
    hopper: bool  # whether the sm_90a code runs
    clusters: tuple[int, ...]  # [size - 1]: how many clusters run at once, at one CTA per SM


class Shape(NamedTuple):
    """A packed weight, as far as the choice of kernel depends on it."""

    strips: int
    steps: int
    block_bytes: int  # codes, scales and zeros of one strip and step


class Kernel(NamedTuple):
    instance: Instance
    warps: int
    splits: int  # CTAs that share a tile's K
    residents: int  # CTAs per SM that its shared memory leaves room for

    @property
    def strips(self) -> int:
        return self.instance.channels // STRIP or self.warps

    @property
    def name(self) -> str:
        """Such as stream-32x8-w8 or wgmma-128x64-k4-solo; docs/kernels.md explains the parts."""
        parts = [self.instance.family, f"{self.strips * STRIP}x{self.instance.tokens}"]
        if self.instance.channels:
            parts.append(f"w{self.warps}")
        if self.splits > 1:
            parts.append(f"k{self.splits}")
        return "-".join(parts if self.residents > 1 else [*parts, "solo"])

    @property
    def register_residents(self) -> int:
        """How many CTAs an SM's registers hold, going by the kernel's launch bounds."""
        small_stream = self.instance.channels in (16, 32) and self.instance.tokens == 8
        return 2 if small_stream or (self.instance.tokens <= 64 and 2 * self.warps <= max(self.instance.warps)) else 1

    def tiles(self, shape: Shape, m: int) -> int:
        return -(-shape.strips // self.strips) * -(-m // self.instance.tokens)

    def least_shared_bytes(self, shape: Shape, m: int) -> int:
        """Shared memory with a pipeline of two stages. The launchers add stages while there is room."""
        tokens, weights = self.instance.tokens, self.strips * shape.block_bytes
        if self.instance.channels:
            return 2 * self.warps * (-(-weights // 128) * 128 + min(m, tokens) * STEP * 2 + 16)
        inbox = -(-self.warps * tokens // 8 // self.splits) * (self.splits - 1) * 512
        return 2 * (-(-weights // 1024) * 1024 + tokens * STEP * 2) + inbox + 1024


@functools.cache
def usable_kernels(gpu: Gpu, shape: Shape) -> Mapping[str, Kernel]:
    """By name. Each of these is right for every M."""
    return {kernel.name: kernel for kernel in _launch_shapes(gpu, shape)}


def _launch_shapes(gpu: Gpu, shape: Shape) -> Iterator[Kernel]:
    for instance in INSTANCES:
        if instance.needs_hopper and not gpu.hopper:
            continue
        can_split = instance.needs_hopper and instance.tokens <= WIDEST_SPLIT_TILE
        for warps in instance.warps:
            for splits in SPLITS if can_split else (1,):
                for residents in (2, 1) if instance.tokens <= 64 else (1,):  # a tie goes to the first
                    kernel = Kernel(instance, warps, splits, residents)
                    fits = kernel.least_shared_bytes(shape, instance.tokens) <= gpu.shared_bytes
                    if fits and splits <= shape.steps and gpu.clusters[splits - 1] > 0:
                        yield kernel
