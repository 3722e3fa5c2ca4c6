"""The kernels that a weight can run on: every instance that reads it, in every launch shape that fits the GPU."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qlinear.kernels.families import FAMILIES, LOCKSTEP, Kernel, Shape
from qlinear.kernels.instances import CODES, INSTANCES, Instance
from qlinear.kernels.layout import SCOPES, Layout
from qlinear.kernels.tiling import STEP, STRIP
from qlinear.number_types import Number

RESERVED_BYTES = 1024  # of shared memory, which the driver adds to every CTA
MOST_TEAM_SPLITS = 4  # in larger clusters, a CTA has too few steps for two teams


class Gpu(NamedTuple):
    sm_count: int
    shared_bytes: int  # the most that one CTA may use
    architecture: str  # of the code that runs on it: "80", "89" or "90a"
    clusters: tuple[int, ...]  # [size - 1]: how many clusters run at once, at one CTA per SM
    capability: tuple[int, int]

    @property
    def hopper(self) -> bool:
        return self.architecture == "90a"

    @property
    def fp8(self) -> bool:
        return self.architecture != "80"


H100 = Gpu(132, 232448, "90a", (132, 66, 39, 30, 22, 17, 15, 15), (9, 0))  # SXM; for planning without a GPU


@functools.lru_cache(maxsize=4096)
def shape_of(layout: Layout, columns: int, gpu: Gpu, has_order: bool = False) -> Shape:
    """`columns` is K, or more where act-order pads it."""
    if layout.inputs is Number.E4M3 and not gpu.fp8:
        layout = layout._replace(input_type=0)
    instances = tuple(
        instance
        for instance in INSTANCES
        if CODES[instance.codes] == (layout.weights, layout.tiled)
        and gpu.architecture in FAMILIES[instance.family].architectures
        and FAMILIES[instance.family].accepts(layout, instance)
        and (has_order or not FAMILIES[instance.family].gathers)
    )
    groups = max(1, STEP // layout.group_size)
    scale_bytes = groups * layout.group_bytes if layout.tiled else STRIP * 4  # a float32 for each row
    block_bytes = STRIP * STEP * layout.weights.bits // 8 + scale_bytes
    strips, steps = -(-layout.n // STRIP), -(-columns // STEP)
    scales_rows = layout.inputs is not None and SCOPES[layout.scope] == "token"
    return Shape(
        instances, strips, steps, block_bytes, bool(layout.tiled), layout.inputs, groups, has_order, scales_rows
    )


class Footprint(NamedTuple):
    stages: int
    shared_bytes: int
    residents: int  # CTAs that an SM really holds


def footprint(kernel: Kernel, gpu: Gpu, shape: Shape, m: int) -> Footprint:
    """Follows the launchers, which a test compares it with, and the kernels' launch bounds."""
    ring, whole = kernel.family.skeleton.ring(kernel, shape, m), gpu.shared_bytes + RESERVED_BYTES
    budget = whole // kernel.residents - RESERVED_BYTES - ring.left_free - ring.fixed
    stages = max(ring.fewest_stages, min(ring.most_stages, budget // ring.stage) // kernel.teams) * kernel.teams
    shared_bytes = stages * ring.stage + ring.fixed
    by_registers = int(kernel.ctas_in_registers(shape, gpu.hopper))
    return Footprint(stages, shared_bytes, min(by_registers, whole // (shared_bytes + RESERVED_BYTES)))


@functools.cache
def usable_kernels(gpu: Gpu, shape: Shape) -> Mapping[str, Kernel]:
    """By name. Each of these is right for every M."""

    def fits(kernel: Kernel) -> bool:
        if kernel.last_wave_splits > 1 and not fits(
            kernel._replace(splits=kernel.last_wave_splits, last_wave_splits=1)
        ):
            return False
        has_room = footprint(kernel, gpu, shape, kernel.tokens).shared_bytes <= gpu.shared_bytes
        return has_room and kernel.parts <= shape.steps and gpu.clusters[kernel.splits - 1] > 0

    return {
        kernel.name: kernel for instance in shape.instances for kernel in _launch_shapes(gpu, instance) if fits(kernel)
    }


def _launch_shapes(gpu: Gpu, instance: Instance) -> Iterator[Kernel]:
    skeleton = FAMILIES[instance.family].skeleton
    for warps, splits, teams in itertools.product(instance.warps, skeleton.splits, (1, 2)):
        if teams > 1 and not (skeleton.persistent and 2 * warps <= max(instance.warps) and splits <= MOST_TEAM_SPLITS):
            continue
        shared = Kernel(instance, warps, splits, residents=2, teams=teams)
        has_solo = gpu.hopper and skeleton is not LOCKSTEP
        if shared.tokens <= 64 or not has_solo:
            yield shared  # first, so that it wins a tie
        if has_solo:
            yield shared._replace(residents=1)
        if shared.parts == 1 and warps >= 8 and shared.tokens > 64 and skeleton.persistent:
            yield from (shared._replace(residents=1, last_wave_splits=last) for last in (2, 3, 4))
