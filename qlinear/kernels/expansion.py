"""When a call writes its weight out as floats, some rows at a time, for torch's own product: csrc/ops/expanded.h."""

import functools
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from qlinear.kernels import heuristic, plan, portable_costs
from qlinear.kernels.catalog import Gpu
from qlinear.kernels.families import Shape
from qlinear.kernels.layout import KERNEL_DTYPES, Layout, PackedWeight, unpack_groups
from qlinear.number_types import Number

NAME = "expanded"
FEWEST_TOKENS = 128
# A channel whose largest weight lies between these loses nothing that matters to fp16's subnormals, or to its range.
FP16_RANGE = 2.0**-10, torch.finfo(torch.float16).max


class Expansion(NamedTuple):
    smallest_m: int
    holds_fp16: bool

    @classmethod
    def of(cls, packed: PackedWeight, smallest_m: int) -> "Expansion | None":
        """None where it would round FP4 weights, which the kernels keep exact."""
        kind, channels = packed.layout.weights, cast(Tensor, packed.channels)
        if kind is Number.NVFP4 and not (channels.view(torch.float32).frexp().mantissa % 0.5 == 0).all():
            return None
        with torch.cuda.device(packed.codes.device):
            torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]  # which a capture could not create
        return cls(smallest_m, not kind.is_fp4 and fits_fp16(packed))

    def takes(self, m: int, dtype: torch.dtype | None, bias: Tensor | None) -> bool:
        """Without a dtype, the input is taken to have a 16-bit bias's, or else bfloat16."""
        dtype = dtype or (bias.dtype if bias is not None and bias.dtype in KERNEL_DTYPES else torch.bfloat16)
        in_range = dtype is torch.bfloat16 or self.holds_fp16
        return m >= self.smallest_m and in_range and (bias is None or bias.dtype is dtype)

    def encode(self) -> str:
        """The end of a plan."""
        return f"|{self.smallest_m} {self.holds_fp16:d}"


def fits_fp16(packed: PackedWeight) -> bool:
    if packed.layout.tiled:
        largest = cast(Tensor, packed.channels).float().exp2()
    else:  # a block's scale says little of a small channel in it
        scales = unpack_groups(packed)[0].float().abs()
        runs = (packed.codes & 0x7F).split(packed.layout.group_size, 1)  # without signs, codes order as numbers do
        peaks = torch.stack([run.amax(1) for run in runs], 1).view(torch.float8_e4m3fn).float()
        blocks = torch.arange(len(peaks), device=peaks.device) // packed.layout.block_rows
        largest = (peaks * scales[blocks]).amax(1)
    return bool(((largest == 0) | (largest.clamp(*FP16_RANGE) == largest)).all())


def can_expand(layout: Layout, shape: Shape) -> bool:
    has_whole_zeros = layout.zeros in (None, Number.INT4, Number.INT8)
    return shape.quantizes_to is None and has_whole_zeros and (shape.tiled or layout.weights is Number.E4M3)


@functools.cache
def smallest_m(gpu: Gpu, layout: Layout, shape: Shape) -> int | None:
    """From which expanding gains the most over all larger M; or None."""
    if not can_expand(layout, shape) or (gpu.hopper and shape.tiled):
        return None
    ranges, best, gain, most = heuristic.choose_kernels(gpu, shape), None, 0.0, 0.0
    for below, m in reversed([*zip((0, *heuristic.BREAKPOINTS), heuristic.BREAKPOINTS, strict=False)]):
        if below < FEWEST_TOKENS:
            break
        fused = portable_costs.estimate(plan.look_up(ranges, m), gpu, shape, m)
        gain -= math.log(m / below) * math.log(portable_costs.estimate_expanded(gpu, shape, m) / fused)
        if gain > most:
            best, most = below + 1, gain
    return best
