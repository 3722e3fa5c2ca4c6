"""When a call writes its weight out as floats, some rows at a time, for torch's own product: csrc/ops/expanded.h."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.kernels import heuristic, plan, portable_costs
from qlinear.kernels.catalog import Gpu
from qlinear.kernels.families import Shape
from qlinear.kernels.layout import Layout, PackedWeight, largest_weights
from qlinear.number_types import Number

NAME = "expanded"
FEWEST_TOKENS = 128
# A channel whose largest weight lies between these loses nothing that matters to fp16's subnormals, or to its range.
FP16_RANGE = 2.0**-10, torch.finfo(torch.float16).max


class Expansion(NamedTuple):
    smallest_m: int
    holds_fp16: bool

    @classmethod
    def of(cls, packed: PackedWeight, smallest_m: int) -> "Expansion":
        with torch.cuda.device(packed.codes.device):
            torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]  # which a capture could not create
        largest = largest_weights(packed)
        return cls(smallest_m, bool(((largest == 0) | (largest.clamp(*FP16_RANGE) == largest)).all()))

    def takes(self, m: int, dtype: torch.dtype, bias: Tensor | None) -> bool:
        in_range = dtype is torch.bfloat16 or self.holds_fp16
        return m >= self.smallest_m and in_range and (bias is None or bias.dtype is dtype)

    def encode(self) -> str:
        """The end of a plan."""
        return f"|{self.smallest_m} {self.holds_fp16:d}"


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
        gain += math.log(m / below) * math.log(fused / portable_costs.estimate_expanded(gpu, shape, m))
        if gain > most:
            best, most = below + 1, gain
    return best
