"""A layer as formats see it, and how it becomes one of our schemes without any weight changing."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from qlinear.activations import StaticRange
from qlinear.scheme import ALL, Scheme, activation_scopes, is_blockwise
from qlinear.weight import QuantizedWeight

BITS = {"int4": 4, "int8": 8, "e4m3": 8}
SMALLEST_GROUP, BLOCK_COLUMNS = 32, 128  # what the kernels take


class Activations(NamedTuple):
    kind: str  # "int8" or "e4m3"
    scope: str = "token"  # as in Scheme; or a description of one that no scheme has
    symmetric: bool = True
    static: StaticRange | None = None


class PlainLayer(NamedTuple):
    """Unlike a scheme's, its groups and blocks may have any size, and ALL stands for the whole dimension."""

    kind: str  # "int4", "int8" or "e4m3"
    weight: QuantizedWeight
    activations: Activations | None = None

    @property
    def bits(self) -> int:
        return BITS[self.kind]


def activations_of(scheme: Scheme, static: StaticRange | None = None) -> Activations | None:
    if scheme.activations is None:
        return None
    return Activations(scheme.activations, scheme.activation_scope, scheme.symmetric_activations, static)


def activation_obstacle(layer: PlainLayer) -> str | None:
    """Why no kernel quantizes the activations as this layer asks."""
    kind, weight, activations = layer
    if activations is None:
        return None
    if kind not in ("int4", activations.kind):
        return f"{activations.kind} activations with {kind} weights"
    if activations.static is None and activations.scope not in activation_scopes(kind):
        return f"{kind} weights with an activation scale per {activations.scope}"
    if weight.zeros is not None and weight.zeros.is_floating_point():
        return "8-bit activations with float zero points"
    if kind == "int8" and (
        weight.zeros is not None
        or weight.g_idx is not None
        or not fits_blocks(weight.group_size, weight.values.shape[1])
    ):
        return f"int8 activations with int8 weights that have zero points, act-order or groups under {BLOCK_COLUMNS}"
    return None


def fits_blocks(group_size: int, k: int) -> bool:
    return group_size == ALL or group_size >= k or group_size % BLOCK_COLUMNS == 0


def scheme_for(kind: str, activations: Activations | None, group_size: int, block_rows: int, symmetric: bool) -> Scheme:
    """Named after the preset that it is, or is nearest to."""
    if kind == "e4m3":
        granularity = "block" if group_size != ALL else "tensor" if block_rows == ALL else "channel"
        name = f"fp8-{granularity if activations else 'weight-only'}"
    elif activations:
        name = f"w{kind[-1]}a8-{'fp8' if activations.kind == 'e4m3' else 'int8'}"
    else:
        name = "w8a16" if kind == "int8" else "w4a16" if symmetric else "w4a16-asym"
    if activations is None:
        return Scheme(name, kind, group_size, symmetric, block_rows)
    return Scheme(name, kind, group_size, symmetric, block_rows, *activations[:3])


def as_scheme(layer: PlainLayer) -> tuple[QuantizedWeight, Scheme]:
    """Repeats scales and zeros until their groups have a size that the kernels take."""
    kind, weight, activations = layer
    k, width = weight.values.shape[1], weight.group_size
    blockwise = is_blockwise(kind, activations is not None)
    if not blockwise:
        weight = per_row(weight)
    size = math.gcd(width, BLOCK_COLUMNS if blockwise else 1 << 24)
    if width == ALL or (width >= k and (size != width or size < (BLOCK_COLUMNS if blockwise else SMALLEST_GROUP))):
        size, weight = ALL, replace(weight, group_size=k, g_idx=None)
    elif weight.g_idx is None and size >= SMALLEST_GROUP:
        weight = regrouped(weight, size)
    else:  # the act-order path takes any grouping of the columns
        size = max(SMALLEST_GROUP, 1 << (width - 1).bit_length())
        g_idx = torch.arange(k, device=weight.values.device) // width if weight.g_idx is None else weight.g_idx
        weight = replace(weight, group_size=size, g_idx=g_idx)
    return weight, scheme_for(kind, activations, size, weight.block_rows, weight.zeros is None)


def regrouped(weight: QuantizedWeight, group_size: int) -> QuantizedWeight:
    """The same weight in smaller groups, whose size divides the present one."""
    if group_size == weight.group_size:
        return weight
    owners = torch.arange(0, weight.values.shape[1], group_size, device=weight.values.device) // weight.group_size
    zeros = None if weight.zeros is None else weight.zeros[:, owners]
    return replace(weight, scales=weight.scales[:, owners], zeros=zeros, group_size=group_size)


def per_row(weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight with scales and zeros for every row."""
    if weight.block_rows == 1:
        return weight
    n = len(weight.values)
    owners = torch.arange(n, device=weight.values.device) // (n if weight.block_rows == ALL else weight.block_rows)
    zeros = None if weight.zeros is None else weight.zeros[owners]
    return replace(weight, scales=weight.scales[owners], zeros=zeros, block_rows=1)
