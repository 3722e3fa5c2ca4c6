"""Rounds a weight to FP4, with each group's best of the scales near the one that just covers it."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.fp4 import GLOBAL_RANGE
from qlinear.number_types import FP4_GROUPS, FP4_SCALES, Number
from qlinear.weight import QuantizedWeight

CHUNK_ELEMENTS = 1 << 22
# In steps of the scale's type from the least that clips nothing. Five of e4m3's put the largest weight on the code
# for 4, which spares a group the wide gap below 6.
SCALE_STEPS = {Number.MXFP4: (0, -1), Number.NVFP4: (0, -1, -2, -3, 1, 2, 3, 4, 5, 6)}
SCALE_BYTES = {Number.MXFP4: (0, 252), Number.NVFP4: (1, 0x7E)}  # of those that are positive, and keep weights finite


def quantize_to_fp4(weight: Tensor, kind: Number, importance: Tensor | None, peak: float | None) -> QuantizedWeight:
    (_, k), size = weight.shape, FP4_GROUPS[kind]
    divisor = _global_divisor(peak_of(weight) if peak is None else peak) if kind is Number.NVFP4 else 1.0
    emphasis = None if importance is None else pad(importance.sqrt(), (0, -k % size)).view(-1, size)
    chunks = [
        _quantize_groups(pad(rows.float() * divisor, (0, -k % size)).unflatten(1, (-1, size)), kind, emphasis)
        for rows in weight.split(max(1, CHUNK_ELEMENTS // k))
    ]
    values, scales = (torch.cat(parts).flatten(1) for parts in zip(*chunks, strict=True))
    global_scale = weight.new_full((1, 1), -divisor, dtype=torch.float32) if kind is Number.NVFP4 else None
    return QuantizedWeight(values[:, :k], scales.view(FP4_SCALES[kind].dtype), None, None, size, 1, global_scale)


def peak_of(weight: Tensor) -> float:
    return float(torch.linalg.vector_norm(weight.detach(), math.inf))


def _global_divisor(peak: float) -> float:
    """Leaves room for the largest weight on the code for 4. As a power of two it rounds nothing, in any format, and
    so a weight's values hardly depend on the layers that share it."""
    exponent = math.frexp(peak / (4 * Number.E4M3.high))[1]
    if 2.0**exponent > GLOBAL_RANGE:
        raise ValueError(f"a weight of {peak:.3g} is too large for nvfp4")
    return min(2.0**-exponent, GLOBAL_RANGE)


def _quantize_groups(groups: Tensor, kind: Number, emphasis: Tensor | None) -> tuple[Tensor, Tensor]:
    """`groups` is float32 [rows, groups, columns]. Returns the codes, and the bytes of the scales."""
    dtype, (least, most) = FP4_SCALES[kind].dtype, SCALE_BYTES[kind]
    every_scale = torch.arange(most + 1, dtype=torch.uint8, device=groups.device).view(dtype).float()
    peaks = groups.abs().amax(-1, keepdim=True)
    covering, size = (
        torch.searchsorted(every_scale, peaks / kind.high),
        peaks.clamp(min=torch.finfo(torch.float32).tiny),
    )
    candidates, errors = [(covering + step).clamp_(least, most) for step in SCALE_STEPS[kind]], []
    for candidate in candidates:
        scales = every_scale[candidate]
        error = kind.nearest(groups / scales).mul_(scales).sub_(groups).div_(size)  # so that no square leaves float32
        errors.append((error if emphasis is None else error.mul_(emphasis)).norm(dim=-1, keepdim=True))
    best = torch.cat(candidates, -1).take_along_dim(torch.cat(errors, -1).argmin(-1, keepdim=True), -1)
    return kind.codes_of(kind.nearest(groups / every_scale[best])), best.to(torch.uint8)
