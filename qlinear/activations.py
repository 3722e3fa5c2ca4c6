"""Static activation ranges."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.scheme import Scheme


class StaticRange(NamedTuple):
    """x is quantized as x / scale + zero."""

    scale: float
    zero: int


def checked_range(scale: Tensor | float | None, zero: Tensor | int | None, scheme: Scheme) -> StaticRange | None:
    if scale is None:
        if zero is not None:
            raise ValueError(
                "input_zero needs an input_scale; for dynamic zero points, pass symmetric_activations=False"
            )
        return None
    if scheme.activations is None:
        raise ValueError(f"{scheme.name} does not quantize activations, so it takes no input_scale")
    static = static_range(scale, zero)
    if static.zero != 0 and scheme.activations != "int8":
        raise ValueError(
            f"only int8 activations can have a zero point, but {scheme.name} has {scheme.activations} ones"
        )
    return static


def static_range(scale: Tensor | float, zero: Tensor | int | None) -> StaticRange:
    step, offset = _one_number(scale, "input_scale"), 0.0 if zero is None else _one_number(zero, "input_zero")
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= step <= 1 / limits.tiny:
        raise ValueError(f"input_scale must be positive and finite, not {step}")
    if offset not in range(-128, 128):
        raise ValueError(f"input_zero must be a whole number in -128..127, not {offset}")
    return StaticRange(step, int(offset))


def range_covering(least: float, most: float, scheme: Scheme) -> StaticRange:
    least, most, tiny = min(least, 0), max(most, 0), torch.finfo(torch.float32).tiny
    if scheme.symmetric_activations:
        return StaticRange(max(-least, most, 448 * tiny) / (448 if scheme.activations == "e4m3" else 127), 0)
    scale = max((most - least) / 255, tiny)
    return StaticRange(scale, round(-least / scale) - 128)


def _one_number(value: Tensor | float, name: str) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be a single number, not {list(value.shape)}")
        return float(value.detach().double())
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a one-element tensor, not {type(value).__name__}")
    return float(value)
