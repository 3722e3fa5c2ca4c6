"""A layer as formats see it, and how it becomes one of our schemes without any weight changing."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from qlinear.activations import Activations, StaticRange, activations_of
from qlinear.number_types import Number
from qlinear.scheme import ALL, Scheme, count_of
from qlinear.weight import QuantizedWeight, checked_weight, within_float32

SMALLEST_GROUP, BLOCK_COLUMNS = 32, 128  # what the kernels take


class PlainLayer(NamedTuple):
    """Unlike a scheme's, its groups and blocks may have any size, and ALL stands for the whole dimension."""

    kind: Number
    weight: QuantizedWeight
    activations: Activations | None = None

    @classmethod
    def from_scheme(cls, weight: QuantizedWeight, scheme: Scheme, static: StaticRange | None = None) -> "PlainLayer":
        """The inverse of `packable`."""
        (n, k), size, g_idx = weight.values.shape, scheme.group_size, weight.g_idx
        if g_idx is not None:  # which may only stand for groups of a size that the kernels lack
            largest, groups = int(g_idx.bincount().max()), weight.scales.shape[1]
            size = size if largest <= size and count_of(k, size) == groups else largest
            if count_of(k, size) == groups and torch.equal(g_idx, torch.arange(k, device=g_idx.device) // size):
                g_idx = None
        rows = ALL if scheme.block_rows == ALL and weight.block_rows == n else weight.block_rows
        weight = replace(weight, g_idx=g_idx, group_size=size, block_rows=rows)
        return cls(scheme.weights, weight, activations_of(scheme, static))

    @property
    def is_blockwise(self) -> bool:
        return self.kind.is_blockwise(self.activations.kind if self.activations else None)

    def to_plain(self) -> "PlainLayer":
        return self


def activation_obstacle(layer: PlainLayer) -> str | None:
    """Why no kernel quantizes the activations as this layer asks."""
    kind, weight, activations = layer
    if activations is None:
        return None
    if activations.kind not in kind.inputs:
        return f"{activations.kind} activations with {kind} weights"
    if activations.static is None and activations.scope not in kind.scopes:
        return f"{kind} weights with an activation scale per {activations.scope}"
    if weight.zeros is not None and weight.zeros.is_floating_point():
        return "8-bit activations with float zero points"
    if kind is activations.kind is Number.INT8 and (
        weight.zeros is not None
        or weight.g_idx is not None
        or not fits_blocks(weight.group_size, weight.values.shape[1])
    ):
        return f"int8 activations with int8 weights that have zero points, act-order or groups under {BLOCK_COLUMNS}"
    return None


def fits_blocks(group_size: int, k: int) -> bool:
    return group_size == ALL or group_size >= k or group_size % BLOCK_COLUMNS == 0


def scheme_for(
    kind: Number, activations: Activations | None, group_size: int, block_rows: int, symmetric: bool
) -> Scheme:
    """Named after the preset that it is, or is nearest to."""
    if kind.is_fp4:
        name = kind.value
    elif not kind.is_integer:
        granularity = "block" if group_size != ALL else "tensor" if block_rows == ALL else "channel"
        name = f"fp8-{granularity if activations else 'weight-only'}"
    elif activations:
        name = f"w{kind.bits}a8-{'int8' if activations.kind.is_integer else 'fp8'}"
    else:
        name = "w8a16" if kind.bits == 8 else "w4a16" if symmetric else "w4a16-asym"
    return Scheme(name, kind, group_size, symmetric, block_rows, *activations[:3] if activations else ())


def packable(layer: PlainLayer) -> tuple[QuantizedWeight, Scheme, StaticRange | None]:
    """The arguments of `pack`, checked. Scales and zeros are repeated until the kernels take their groups."""
    kind, weight, activations = layer
    k, width = weight.values.shape[1], weight.group_size
    if kind.is_fp4:  # which has one size of group, and whose readers check each scale
        return within_float32(weight), scheme_for(kind, None, width, block_rows=1, symmetric=True), None
    blockwise = layer.is_blockwise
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
    scheme = scheme_for(kind, activations, size, weight.block_rows, symmetric=weight.zeros is None)
    weight = checked_weight(weight.values, weight.scales, weight.zeros, weight.g_idx, scheme)
    return weight, scheme, activations.static if activations else None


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
