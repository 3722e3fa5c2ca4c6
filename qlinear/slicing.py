"""Cuts a quantized weight into shards that hold exactly its values."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from qlinear.number_types import FP4_GROUPS
from qlinear.plain import BLOCK_COLUMNS, SMALLEST_GROUP, per_row, regrouped
from qlinear.scheme import ALL, Scheme
from qlinear.weight import QuantizedWeight


def cut_rows(weight: QuantizedWeight, scheme: Scheme, rows: slice) -> tuple[QuantizedWeight, Scheme]:
    """Any rows will do: where they start inside a block, its scales are repeated for lower blocks."""
    if scheme.block_rows == weight.block_rows == 1:
        return weight.rows(rows), scheme
    values = weight.values[rows]
    if scheme.block_rows == ALL and len(weight.scales) == 1:
        return replace(weight, values=values, block_rows=len(values)), scheme
    height = math.gcd(weight.block_rows, rows.start)
    blocks = torch.arange(rows.start, rows.stop, height, device=values.device) // weight.block_rows
    zeros = None if weight.zeros is None else weight.zeros[blocks]
    shard = replace(weight, values=values, scales=weight.scales[blocks], zeros=zeros, block_rows=height)
    return shard, replace(scheme, block_rows=height)


def pick_rows(weight: QuantizedWeight, scheme: Scheme, rows: Tensor) -> tuple[QuantizedWeight, Scheme]:
    """In any order. Unless they are a run, each gets its block's scales."""
    if (rows.diff() == 1).all():
        return cut_rows(weight, scheme, slice(int(rows[0]), int(rows[-1]) + 1))
    return per_row(weight).rows(rows.to(weight.values.device)), replace(scheme, block_rows=1)


def cut_columns(weight: QuantizedWeight, scheme: Scheme, columns: slice) -> tuple[QuantizedWeight, Scheme]:
    """Where the columns start inside a group, its scales are repeated for smaller groups, or it is padded as
    act-order's are. Raises ValueError for a scheme that allows neither."""
    values, size, g_idx = weight.values[:, columns], math.gcd(weight.group_size, columns.start), weight.g_idx
    if weight.scales.shape[1] == 1:
        return replace(weight, values=values), scheme
    groups: slice | Tensor
    if g_idx is None and size % _smallest_group(scheme) == 0:
        weight, groups = regrouped(weight, size), slice(columns.start // size, math.ceil(columns.stop / size))
        scheme = replace(scheme, group_size=size)
    elif scheme.is_blockwise or scheme.weights.is_fp4:
        raise ValueError(f"a shard from column {columns.start} would cut its groups of {weight.group_size}")
    else:
        g_idx = torch.arange(columns.stop, device=values.device) // weight.group_size if g_idx is None else g_idx
        groups, g_idx = g_idx[columns].unique(return_inverse=True)
    zeros = None if weight.zeros is None else weight.zeros[:, groups]
    return replace(weight, values=values, scales=weight.scales[:, groups], zeros=zeros, g_idx=g_idx), scheme


def column_obstacle(weight: QuantizedWeight, scheme: Scheme, static: bool, width: int) -> str | None:
    """Why shards of `width` columns would not add up to the layer, and what avoids that."""
    dynamic = scheme.activations is not None and not static
    if dynamic and scheme.activation_scope != "group":
        return "each activation scale depends on a whole row (not so in fp8-block, or with static or 16-bit ones)"
    if weight.g_idx is not None:
        return "their groups are scattered over the columns (not so without act-order, in groups of 32, 64 or 128)"
    if width % (unit := _smallest_group(scheme)) and (dynamic or weight.scales.shape[1] > 1):
        return f"shards of {width} columns would cut their groups (not so where tp_size leaves a multiple of {unit})"
    return None


def _smallest_group(scheme: Scheme) -> int:
    return BLOCK_COLUMNS if scheme.is_blockwise else FP4_GROUPS.get(scheme.weights, SMALLEST_GROUP)
