"""The kernels that a weight can run on: every instance that reads it, in every launch shape that fits the GPU."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qlinear.kernels.instances import CODES, INSTANCES, Instance
from qlinear.kernels.layout import Layout, Scope, Type
from qlinear.kernels.tiling import STEP, STRIP

SPLITS = (1, 2, 3, 4, 6, 8)
RESERVED_BYTES = 1024  # of shared memory, which the driver adds to every CTA
QUANTIZER_ROOM = 4800  # bytes, as in csrc/sm90/pipeline.cuh
PLAIN_BLOCK_BYTES = STRIP * (STEP + 4)  # with a float32 scale for each row


class Gpu(NamedTuple):
    sm_count: int
    shared_bytes: int  # the most that one CTA may use
    hopper: bool  # whether the sm_90a code runs
    clusters: tuple[int, ...]  # [size - 1]: how many clusters run at once, at one CTA per SM


H100 = Gpu(132, 232448, True, (132, 66, 39, 30, 22, 17, 15, 15))  # SXM; for planning where there is no GPU


class Shape(NamedTuple):
    """A packed weight, as far as the choice of kernel depends on it."""

    codes: str  # as in Instance
    families: tuple[str, ...]  # those that can multiply it
    strips: int
    steps: int
    block_bytes: int  # codes, scales and zeros of one strip and step
    quantizes_to: int = Type.NONE  # what a call turns x into first
    groups: int = 1  # per step

    @property
    def tiled(self) -> bool:
        return CODES[self.codes][1]


def shape_of(layout: Layout, columns: int, gpu: Gpu) -> Shape:
    """`columns` is K, or more where act-order pads it."""
    quantizes = layout.input_type == Type.INT8 or (layout.input_type == Type.E4M3 and gpu.hopper)
    usable = {
        "stream": not (quantizes and layout.scope == Scope.GROUP),
        "fused": quantizes and layout.scope != Scope.TENSOR,
    }
    groups = max(1, STEP // layout.group_size)
    if layout.tiled:
        codes, block_bytes = f"Int{layout.bits}", STRIP * STEP * layout.bits // 8 + groups * layout.group_bytes
        usable["wgmma16"] = True
        usable["wgmma8"] = (
            quantizes
            and groups <= (2 if layout.input_type == Type.E4M3 else 1)
            and layout.zero_type in (Type.NONE, Type.INT4)
            and not layout.asymmetric
        )
    else:
        codes, block_bytes = "PlainE4m3" if layout.weight_type == Type.E4M3 else "PlainInt8", PLAIN_BLOCK_BYTES
        usable |= dict.fromkeys(plain_families(layout.n, columns, layout.block_rows, layout.group_size), quantizes)
    families = tuple(family for family, can in usable.items() if can)
    strips, steps = -(-layout.n // STRIP), -(-columns // STEP)
    return Shape(codes, families, strips, steps, block_bytes, layout.input_type if quantizes else Type.NONE, groups)


def plain_families(n: int, k: int, block_rows: int, block_columns: int) -> tuple[str, ...]:
    """The Hopper families for a plain weight. An unswapped tile takes one weight scale per step."""
    unswapped = block_columns >= k or block_rows >= n or block_rows % 128 == 0
    return ("swapped", "unswapped") if unswapped else ("swapped",)


class Footprint(NamedTuple):
    stages: int
    shared_bytes: int
    residents: int  # CTAs that an SM really holds


class Kernel(NamedTuple):
    instance: Instance
    warps: int
    splits: int  # CTAs that share a tile's K
    residents: int  # CTAs per SM that its shared memory leaves room for

    @property
    def strips(self) -> int:
        return self.instance.channels // STRIP or self.warps

    @property
    def tokens(self) -> int:
        instance = self.instance
        return (
            instance.tokens * self.warps // max(instance.warps) if instance.family == "unswapped" else instance.tokens
        )

    @property
    def name(self) -> str:
        """Such as stream-32x8-w8 or wgmma16-128x64-k4-solo; docs/kernels.md explains the parts."""
        parts = [self.instance.family, f"{self.strips * STRIP}x{self.tokens}"]
        if self.instance.streams:
            parts.append(f"w{self.warps}")
        if self.splits > 1:
            parts.append(f"k{self.splits}")
        return "-".join(parts if self.residents > 1 else [*parts, "solo"])

    @property
    def uses_outbox(self) -> bool:
        return self.instance.has_outbox and self.warps == 8 and self.splits == 1

    def tiles(self, shape: Shape, m: int) -> int:
        return -(-shape.strips // self.strips) * -(-m // self.tokens)

    def footprint(self, gpu: Gpu, shape: Shape, m: int) -> Footprint:
        """Follows the launchers, which add stages while there is room, and the kernels' launch bounds."""
        instance, weights = self.instance, self.strips * shape.block_bytes
        whole, room = gpu.shared_bytes + RESERVED_BYTES, 0
        if instance.streams:
            x = min(m, self.tokens) * instance.x_bytes
            stage, most = self.warps * -(-weights // 128) * 128, min(4, -(-shape.steps // self.warps))
            fixed = self.warps * 64 + (shape.steps * (x + 128) if instance.family == "fused" else self.warps * x)
        else:
            stage = -(-(weights + self.tokens * (instance.x_bytes + 4 * (not shape.tiled))) // 1024) * 1024
            warp_sums = 4 * self.strips * STRIP * self.tokens // self.warps
            fixed, most = -(-self.warps // self.splits) * (self.splits - 1) * warp_sums + 264, 16
            fixed += self.warps * (warp_sums // 2 if self.uses_outbox else 512 * (instance.family == "unswapped"))
            room = QUANTIZER_ROOM if shape.quantizes_to and self.residents == 1 else 0
        stages = max(2, min(most, (whole // self.residents - RESERVED_BYTES - room - fixed) // stage))
        shared_bytes = stages * stage + fixed
        small = instance.codes == "Int4" and instance.tokens <= 8 and instance.channels <= 32 and shape.groups == 1
        halved = small and instance.family == "stream" and gpu.hopper
        by_registers = max(instance.warps) * (2 if halved else 1) // self.warps
        return Footprint(stages, shared_bytes, min(by_registers, whole // (shared_bytes + RESERVED_BYTES)))


@functools.cache
def usable_kernels(gpu: Gpu, shape: Shape) -> Mapping[str, Kernel]:
    """By name. Each of these is right for every M."""
    instances = [instance for instance in INSTANCES if _serves(instance, gpu, shape)]
    return {
        kernel.name: kernel
        for instance in instances
        for kernel in _launch_shapes(instance)
        if kernel.footprint(gpu, shape, kernel.tokens).shared_bytes <= gpu.shared_bytes
        and kernel.splits <= shape.steps
        and gpu.clusters[kernel.splits - 1] > 0
    }


def _serves(instance: Instance, gpu: Gpu, shape: Shape) -> bool:
    if instance.family == "wgmma8" and shape.groups > 1 and instance.tokens <= 64:
        return False
    return instance.codes == shape.codes and instance.family in shape.families and (gpu.hopper or instance.streams)


def _launch_shapes(instance: Instance) -> Iterator[Kernel]:
    for warps in instance.warps:
        for splits in (1,) if instance.streams else SPLITS:
            shared = Kernel(instance, warps, splits, 2)
            if shared.tokens <= 64:
                yield shared  # first, so that it wins a tie
            yield shared._replace(residents=1)
