"""How a layer quantizes its input, and what that does to it."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.number_types import Number
from qlinear.scheme import Scheme

GROUP_COLUMNS = 128


class StaticRange(NamedTuple):
    """x is quantized as x / scale + zero."""

    scale: float
    zero: int


class Activations(NamedTuple):
    kind: Number
    scope: str = "token"  # as in Scheme; or a description of one that no scheme has
    symmetric: bool = True
    static: StaticRange | None = None

    def apply(self, x: Tensor) -> Tensor:
        """What float32 `x` is worth after quantization. A row that cannot be quantized becomes NaN."""
        if x.numel() == 0:
            return x
        k = x.shape[-1]
        width = GROUP_COLUMNS if self.scope == "group" and self.static is None else k
        runs = pad(x, (0, -k % width)).unflatten(-1, (-1, width))
        scale, zero = self._dynamic_range(runs) if self.static is None else self.static
        if self.static is not None:
            scale = torch.where(runs.isnan().any(-1, keepdim=True), torch.nan, scale)
        return torch.flatten((self.kind.nearest(runs / scale + zero) - zero) * scale, -2)[..., :k]

    def covering(self, least: float, most: float) -> StaticRange:
        kind, least, most, tiny = self.kind, min(least, 0), max(most, 0), torch.finfo(torch.float32).tiny
        if self.symmetric:
            return StaticRange(max(-least, most, kind.high * tiny) / kind.high, 0)
        scale = max((most - least) / (kind.high - kind.low), tiny)
        return StaticRange(scale, round(-least / scale) + kind.low)

    def _dynamic_range(self, runs: Tensor) -> tuple[Tensor, Tensor]:
        above, below = runs.amax(-1, keepdim=True).clamp(min=0), (-runs).amax(-1, keepdim=True).clamp(min=0)
        finite = above.isfinite() & below.isfinite()
        span = torch.maximum(above, below) if self.symmetric else above + below
        if self.scope == "tensor":
            span = span.where(finite, 0).max()
        # A tensor, since on a GPU torch turns division by a number into a product, which rounds differently.
        levels = torch.full_like(span, self.kind.high if self.symmetric else self.kind.high - self.kind.low)
        scale = (span / levels).clamp(min=torch.finfo(torch.float32).tiny).where(finite, torch.nan)
        return scale, torch.zeros_like(scale) if self.symmetric else (below / scale).round() + self.kind.low


def activations_of(scheme: Scheme, static: StaticRange | None = None) -> Activations | None:
    kind = scheme.activations
    return None if kind is None else Activations(kind, scheme.activation_scope, scheme.symmetric_activations, static)


def checked_range(scale: Tensor | float | None, zero: Tensor | int | None, scheme: Scheme) -> StaticRange | None:
    if scale is None:
        if zero is not None:
            raise ValueError("input_zero needs an input_scale; for dynamic ones, pass symmetric_activations=False")
        return None
    if scheme.activations is None:
        raise ValueError(f"{scheme.name} does not quantize activations, so it takes no input_scale")
    static = static_range(scale, zero)
    if static.zero != 0 and not scheme.activations.is_integer:
        raise ValueError(f"only int8 activations can have a zero point, and {scheme.name} has {scheme.activations}")
    return static


def static_range(scale: Tensor | float, zero: Tensor | int | None) -> StaticRange:
    step, offset = _one_number(scale, "input_scale"), 0.0 if zero is None else _one_number(zero, "input_zero")
    limits = torch.finfo(torch.float32)
    if not limits.tiny <= step <= 1 / limits.tiny:
        raise ValueError(f"input_scale must be positive and finite, not {step}")
    if offset not in range(-128, 128):
        raise ValueError(f"input_zero must be a whole number in -128..127, not {offset}")
    return StaticRange(step, int(offset))


def _one_number(value: Tensor | float, name: str) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must be a single number, not {list(value.shape)}")
        return float(value.detach().double())
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a one-element tensor, not {type(value).__name__}")
    return float(value)
