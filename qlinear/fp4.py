"""The scales of FP4 weights: a byte for each group, and in NVFP4 a float32 global scale above them.

ModelOpt multiplies by its global scales, and compressed-tensors divides. A reciprocal would round, so ours carry that
in their sign: a negative one divides, by its magnitude.
"""

import torch
from torch import Tensor

from qlinear.number_types import FP4_SCALES, Number

GLOBAL_RANGE = 2.0**100  # either way from 1, which keeps the kernels' factors within float32


def with_global_scale(scales: Tensor, global_scale: Tensor) -> Tensor:
    return torch.where(global_scale < 0, scales / -global_scale, scales * global_scale)


def stored_as(global_scale: Tensor, divisor: bool) -> Tensor | None:
    """The one positive number of a format that divides, or multiplies. None if there is no such number."""
    first = global_scale.flatten()[:1]
    if (global_scale.view(torch.int32) != first.view(torch.int32)).any():
        return None
    if bool(first.signbit()) == divisor:
        return first.abs()
    return 1 / first.abs() if torch.frexp(first.abs()).mantissa == 0.5 else None


def checked_global_scale(given: Tensor | float, rows: int = 1, name: str = "global_scale") -> Tensor:
    """A positive number, or one for each row, as float32 [1, 1] or [rows, 1]."""
    if not isinstance(given, Tensor | float | int) or (number := torch.as_tensor(given)).is_complex():
        raise TypeError(f"{name} must be a number or a tensor of them, not {type(given).__name__}")
    if number.numel() != 1 and number.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must be a single number, or one for each of {rows} rows, not {list(number.shape)}")
    number = number.detach().float().reshape(-1, 1)
    if not (sound := (number >= 1 / GLOBAL_RANGE) & (number <= GLOBAL_RANGE)).all():
        raise ValueError(f"{name} must be positive and finite, from 2**-100 to 2**100, not {number[~sound][0]:g}")
    return number


def checked_scales(scales: Tensor, kind: Number) -> Tensor:
    """In their one-byte type. They may come as its bytes, or as wider floats that it holds exactly."""
    own = FP4_SCALES[kind]
    if scales.dtype == torch.uint8:
        scales = scales.view(own.dtype)
    elif not scales.is_floating_point():
        raise TypeError(f"scales for {kind} must be {own.dtype}, or its bytes as uint8, not {scales.dtype}")
    wide = scales.double()
    if not wide.isfinite().all():
        raise ValueError("NaN or infinity in scales")
    if wide.signbit().any():
        raise ValueError(f"negative scales, which {kind} does not have")
    if scales.dtype != own.dtype and not torch.equal((scales := scales.float().to(own.dtype)).double(), wide):
        raise ValueError(f"scales for {kind} must be {own} numbers, and are never rounded; pass {own.dtype}")
    return scales
