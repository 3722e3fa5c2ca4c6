"""One record for each family of kernels: where it is built, which weights it takes, and what it asks of an SM."""

from collections.abc import Callable
from typing import NamedTuple

from qlinear.kernels.instances import CODES, Instance
from qlinear.kernels.layout import SCOPES, Layout
from qlinear.kernels.tiling import STEP, STRIP
from qlinear.number_types import Number

QUANTIZER_ROOM = 4800  # bytes, as in csrc/sm90/pipeline.cuh

Order = tuple[str, int, int]  # in which a kernel adds up: a family's, in runs of K, and in turns within each


class Shape(NamedTuple):
    """A packed weight, as far as the choice of kernel depends on it."""

    instances: tuple[Instance, ...]  # those that can multiply it
    strips: int
    steps: int
    block_bytes: int  # codes, scales and zeros of one strip and step
    tiled: bool
    quantizes_to: Number | None  # what a call turns x into first
    groups: int  # per step
    has_order: bool = False  # of columns, into which x must be gathered
    scales_rows: bool = False  # whether x must be surveyed for a scale that spans a row


class Kernel(NamedTuple):
    """An instance, and how it is launched, as Launch in csrc/common/problem.h has it."""

    instance: Instance
    warps: int
    splits: int  # CTAs that share a tile's K
    residents: int  # CTAs per SM that its shared memory leaves room for
    last_wave_splits: int = 1  # as `splits`, for the tiles of a short last wave
    teams: int = 1  # of `warps` warps each, which take a CTA's steps in turn

    @property
    def family(self) -> "Family":
        return FAMILIES[self.instance.family]

    @property
    def strips(self) -> int:
        return self.instance.channels // STRIP or self.warps

    @property
    def tokens(self) -> int:
        tokens = self.instance.tokens
        return tokens if self.family.swaps else tokens * self.warps // max(self.instance.warps)

    @property
    def parts(self) -> int:
        """Of K, whose sums a pipeline adds up."""
        return self.splits * self.teams

    @property
    def order(self) -> Order | None:
        """Kernels that agree in this give a row the same bits. None if even its own order depends on M."""
        turns = self.warps if self.family.skeleton is STREAMING else self.teams
        order = (self.family.sums_like or self.instance.family, self.splits, turns)
        return order if self.last_wave_splits == 1 else None

    @property
    def name(self) -> str:
        """Such as stream-32x8-w8 or wgmma16-128x64-k4-solo; docs/kernels.md explains the parts."""
        name = f"{self.instance.family}-{self.strips * STRIP}x{self.tokens}"
        name += f"-w{self.warps}" * (self.family.skeleton is STREAMING) + f"-k{self.splits}" * (self.splits > 1)
        name += f"-t{self.teams}" * (self.teams > 1) + f"-last{self.last_wave_splits}" * (self.last_wave_splits > 1)
        return name + "-solo" * (self.residents == 1)

    @property
    def uses_outbox(self) -> bool:
        """Whether it writes y through csrc/sm90/outbox.cuh, given an N that 8 divides."""
        return self.warps == 8 and self.parts == 1 and self.family.has_outbox(self.instance)

    @property
    def granule(self) -> int:
        """It multiplies an expert's tokens in runs of this many."""
        return self.family.granule(self.instance) or self.tokens

    def follows_small_kernel(self, shape: Shape) -> bool:
        """Whether a quantizer or a gather must run before it."""
        needs_quantizer = shape.quantizes_to is not None and not self.family.quantizes
        return needs_quantizer or (shape.has_order and not self.family.gathers)

    def ctas_in_registers(self, shape: Shape, hopper: bool) -> float:
        """How many times its CTA fits in an SM's registers, by its launch bounds."""
        halved = self.family.halves_registers(self.instance, shape, hopper)
        return max(self.instance.warps) * (2 if halved else 1) / (self.warps * self.teams)

    def tiles(self, shape: Shape, m: int) -> int:
        return -(-shape.strips // self.strips) * -(-m // self.tokens)


class Ring(NamedTuple):
    """A kernel's shared memory, in bytes. Its launcher adds stages while there is room."""

    stage: int
    most_stages: int
    fixed: int
    left_free: int = 0
    fewest_stages: int = 2


def _warp_rings(kernel: Kernel, shape: Shape, m: int) -> Ring:
    family, rows = kernel.family, min(m, kernel.tokens)
    x, fixed = rows * family.x_bytes, 0
    if family.quantizes:
        x, fixed = kernel.tokens * family.x_bytes, kernel.warps * 4
    if family.gathers:
        x, fixed = x + STEP * 4, rows * (shape.steps * family.x_bytes + 128)
    return Ring(kernel.warps * (-(-kernel.strips * shape.block_bytes // 128) * 128 + x), 2, fixed)


def _shared_ring(kernel: Kernel, shape: Shape, m: int) -> Ring:
    stage = kernel.strips * shape.block_bytes + kernel.tokens * (kernel.family.x_bytes + 4 * (not shape.tiled))
    warp_sums = 4 * kernel.strips * STRIP * kernel.tokens // kernel.warps
    inbox = -(-kernel.warps // kernel.parts) * kernel.teams * (kernel.parts - 1) * warp_sums
    scratch = kernel.warps * (warp_sums // 2 if kernel.uses_outbox else 512 * (not kernel.family.swaps))
    room = QUANTIZER_ROOM if shape.quantizes_to and kernel.residents == 1 else 0
    return Ring(-(-stage // 1024) * 1024, 16, inbox + scratch + 264, room)


def _lockstep_ring(kernel: Kernel, shape: Shape, m: int) -> Ring:
    """Its depth is fixed, by the GPUs with the least shared memory."""
    inputs = kernel.tokens * kernel.family.x_bytes + (not shape.tiled) * -(-kernel.tokens // 32) * 128
    usual = inputs + kernel.strips * (STRIP * STEP * CODES[kernel.instance.codes][0].bits // 8 + 128)
    stages = max(2, min(6, (99 << 10) // usual))
    return Ring(-(-(inputs + kernel.strips * shape.block_bytes) // 128) * 128, stages, 0, fewest_stages=stages)


class Skeleton(NamedTuple):
    """The launcher and main loop that several families share."""

    namespace: str
    ring: Callable[[Kernel, Shape, int], Ring]
    splits: tuple[int, ...]
    persistent: bool  # whether a CTA takes tile after tile, unless K is split


STREAMING = Skeleton("stream", _warp_rings, splits=(1,), persistent=False)
LOCKSTEP = Skeleton("lockstep", _lockstep_ring, splits=(1,), persistent=False)
PIPELINE = Skeleton("hopper", _shared_ring, splits=(1, 2, 3, 4, 6, 8), persistent=True)


class Family(NamedTuple):
    header: str  # in csrc. It has a function of the family's name, which takes an instance's sizes
    architectures: tuple[str, ...]  # the values of Gpu.architecture that use it
    skeleton: Skeleton
    costs: str  # the prefix of its constants in the cost models, where {} stands for the type of x
    x_bytes: int  # of one token and step, as it reads them
    accepts: Callable[[Layout, Instance], bool]  # among the weights that have the instance's codes
    has_outbox: Callable[[Instance], bool] = lambda _: False
    granule: Callable[[Instance], int] = lambda _: 0  # where it has narrower main loops for tiles that are not full
    # So that two CTAs always fit. The last argument is whether the sm_90a code runs.
    halves_registers: Callable[[Instance, Shape, bool], bool] = lambda *_: False
    swaps: bool = True  # whether the weight is the A operand. If not, its warps divide the tokens
    quantizes: bool = False  # x itself, without a kernel before it
    gathers: bool = False  # x into act-order, likewise
    sums_like: str | None = None  # another family, whose bits it gives

    @property
    def has_fp8_code(self) -> bool:
        return self.quantizes or self.x_bytes == STEP


def _takes_bytes(layout: Layout, smallest_group: int) -> bool:
    """Whether an int4 weight can go to the 8-bit tensor cores."""
    symmetric = layout.inputs is not None and not layout.asymmetric
    return symmetric and layout.group_size >= smallest_group and layout.zeros in (None, Number.INT4)


def _wgmma8_accepts(layout: Layout, instance: Instance) -> bool:
    return _takes_bytes(layout, STEP // 2 if layout.inputs is Number.E4M3 and instance.tokens > 64 else STEP)


def _mma8_accepts(layout: Layout, instance: Instance) -> bool:
    if not layout.tiled:
        return layout.inputs is not None
    return _takes_bytes(layout, STEP // 2 if instance.tokens <= 64 else STEP)


def _fused_accepts(layout: Layout, instance: Instance) -> bool:
    """It surveys only a lone row for its scale."""
    scopes = ("group", "static", "token") if instance.tokens == 1 else ("group", "static")
    return layout.inputs is not None and SCOPES[layout.scope] in scopes


def _is_lean_stream(instance: Instance, shape: Shape, on_hopper: bool) -> bool:
    has_lean_codes = CODES[instance.codes][0].is_fp4 or (instance.codes == "Int4" and shape.groups == 1)
    return on_hopper and has_lean_codes and instance.tokens <= 8 and instance.channels <= 32


def _has_four_warps(instance: Instance, *_: object) -> bool:
    return instance.warps == (4,)


def _unswapped_accepts(layout: Layout, _: Instance) -> bool:
    """Its tile takes one weight scale per step."""
    whole_tiles = layout.group_size >= layout.k or layout.block_rows >= layout.n or layout.block_rows % 128 == 0
    return layout.inputs is not None and whole_tiles


OFF_HOPPER, HOPPER = ("80", "89"), ("90a",)
EVERYWHERE = OFF_HOPPER + HOPPER
# fmt: off
FAMILIES = {
    "stream": Family(
        "sm80/stream.cuh", EVERYWHERE, STREAMING, "stream", x_bytes=256,
        accepts=lambda layout, _: not (layout.inputs and SCOPES[layout.scope] == "group"),
        halves_registers=_is_lean_stream,
    ),
    "fused": Family(
        "sm80/stream.cuh", EVERYWHERE, STREAMING, "fused", x_bytes=256, quantizes=True,
        accepts=_fused_accepts, halves_registers=_is_lean_stream,
    ),
    "gathered": Family(
        "sm80/stream.cuh", EVERYWHERE, STREAMING, "stream", x_bytes=256, gathers=True, sums_like="stream",
        accepts=lambda layout, _: layout.inputs is None, halves_registers=_is_lean_stream,
    ),
    "stream8": Family(
        "sm80/stream.cuh", EVERYWHERE, STREAMING, "stream8", x_bytes=128, halves_registers=_is_lean_stream,
        accepts=lambda layout, _: layout.inputs is Number.INT8 and _takes_bytes(layout, STEP),
    ),
    "mma16": Family(
        "sm80/mma16.cuh", OFF_HOPPER, LOCKSTEP, "mma16", x_bytes=256,
        accepts=lambda *_: True, halves_registers=_has_four_warps,
    ),
    "widened": Family(
        "sm80/mma16.cuh", EVERYWHERE, LOCKSTEP, "widened", x_bytes=256,
        accepts=lambda layout, _: layout.inputs is None, halves_registers=_has_four_warps,
    ),
    "mma8": Family(
        "sm80/mma8.cuh", OFF_HOPPER, LOCKSTEP, "mma8", x_bytes=128, halves_registers=_has_four_warps,
        accepts=_mma8_accepts,
    ),
    "wgmma16": Family(
        "sm90/wgmma16.cuh", HOPPER, PIPELINE, "wgmma16", x_bytes=256,
        accepts=lambda *_: True, has_outbox=lambda one: one.tokens == 192,
        granule=lambda one: 32 * (one.tokens == 192),
    ),
    "wgmma8": Family(
        "sm90/wgmma8.cuh", HOPPER, PIPELINE, "wgmma8_{}", x_bytes=128,
        accepts=_wgmma8_accepts, has_outbox=lambda one: one.tokens > 128,
    ),
    "swapped": Family(
        "sm90/scaled.cuh", HOPPER, PIPELINE, "swapped", x_bytes=128,
        accepts=lambda layout, _: layout.inputs is not None,
    ),
    "unswapped": Family(
        "sm90/scaled.cuh", HOPPER, PIPELINE, "unswapped", x_bytes=128, swaps=False, sums_like="swapped",
        accepts=_unswapped_accepts, has_outbox=lambda one: one.channels >= 96,
    ),
}
# fmt: on
