"""The steps between a decoder's linear layers. csrc/decoder has their kernels, and a CPU runs their references."""

from typing import Any

import torch
from torch import Tensor

from qlinear.kernels import ops
from qlinear.kernels.experts import ACTIVATIONS, Gate
from qlinear.kernels.layout import KERNEL_DTYPES

# As in csrc/decoder/steps.h. A row is a whole number of pieces.
PIECE, MOST_NORM_COLUMNS, MOST_HEAD_COLUMNS = 8, 16384, 256

_definitions = torch.library.Library("qlinear", "FRAGMENT")
_definitions.define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, float offset, float epsilon, Tensor(a!)? sum, Tensor(b!) y) -> ()"
)
_definitions.define("gate(Tensor gates, Tensor ups, int activation, Tensor(a!) y) -> ()")
_definitions.define("rotate(Tensor x, Tensor cos, Tensor sin, Tensor(a!) y) -> ()")
_definitions.define(
    "attend(Tensor queries, Tensor(a!) keys, Tensor(b!) values, Tensor mask, float scale, float cap, Tensor? sinks, "
    "Tensor? new_keys, Tensor? new_values, Tensor? slot, Tensor? cos, Tensor? sin, bool is_early, Tensor(c!) y) -> ()"
)
_norm, _gate, _rotate, _attend = (
    getattr(torch.ops.qlinear, name).default for name in ("norm", "gate", "rotate", "attend")
)


def takes(x: Tensor, most_columns: int = 2**31 - 1) -> bool:
    """Whether the steps serve such a tensor. On a CPU only its type is free, so that both fuse the same code."""
    if not 1 <= x.ndim <= 4 or not all(type(size) is int for size in (x.shape[-1], x.stride(-1))):
        return False
    if x.device.type == "cuda" and not ops.has_kernels(x.device.index):
        return False
    has_rows = x.stride(-1) == 1 and x.shape[-1] % PIECE == 0 and 0 < x.shape[-1] <= most_columns
    return has_rows and (x.dtype in KERNEL_DTYPES or (x.device.type == "cpu" and x.dtype is torch.float32))


def norm(x: Tensor, weight: Tensor | None, offset: float, epsilon: float) -> Tensor:
    """x / sqrt(mean(x^2) + epsilon) * (weight + offset), where no weight counts as 0."""
    if not x.is_cuda:
        normed = torch.rms_norm(x.float(), x.shape[-1:], eps=epsilon)
        return (normed * (offset if weight is None else weight.float() + offset)).to(x.dtype)
    _launch(_norm, x, None, weight, offset, epsilon, None, y := _like(x))
    return y


def add_and_norm(x: Tensor, residual: Tensor, *of_norm: Any) -> tuple[Tensor, Tensor]:
    if not x.is_cuda:
        return (total := x + residual), norm(total, *of_norm)
    _launch(_norm, x, residual, *of_norm, total := _like(x), y := _like(x))
    return total, y


def gate(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    if not gates.is_cuda:
        return Gate(activation)(gates, ups)
    _launch(_gate, gates, ups, ACTIVATIONS.index(activation), y := _like(gates))
    return y


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Of as many columns as `cos` has, it turns each of the first half with its twin in the second."""
    if not x.is_cuda:
        turned, rest = x.float().tensor_split([cos.shape[-1]], -1)
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-high, low], -1) * sin, rest], -1).to(x.dtype)
    _launch(_rotate, x, cos, sin, y := _like(x))
    return y


def store(slots: Tensor, new: Tensor, slot: Tensor) -> Tensor:
    """Writes one token's keys or values into [batch, heads, slots, columns], and returns all of them."""
    return slots.index_copy_(2, slot.view(1), new)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    cap: float,
    sinks: Tensor | None,
    new: tuple[Tensor, Tensor, Tensor] | None = None,
    rotation: tuple[Tensor, Tensor] | None = None,
    is_early: bool = False,
) -> Tensor:
    """From [batch, heads, 1, columns] to [batch, 1, heads, columns].

    Args:
        queries: whose heads share those of `keys` and `values` in equal runs.
        keys: [batch, heads, slots, columns].
        values: the same, perhaps with other columns.
        mask: [batch or 1, heads or 1, 1, slots], which is added to the scores.
        scale: of the products.
        cap: unless 0, scaled products become cap * tanh(product / cap).
        sinks: [heads], a score that joins the softmax and has no value.
        new: keys, values and a slot to `store` first. Later slots count as masked.
        rotation: the cos and sin with which to `rotate` the queries and the new keys.
        is_early: whether another call ran since the past slots, the slot, the mask and the rotation were
            written. If so, they are read while the previous kernel is still running.
    """
    if queries.is_cuda:
        y = queries.new_empty(*queries.shape[:-1], values.shape[-1])
        optional = *(new or (None,) * 3), *(rotation or (None,) * 2)
        _launch(_attend, queries, keys, values, mask, scale, cap, sinks, *optional, is_early, y)
        return y.transpose(1, 2)
    queries = rotate(queries, *rotation) if rotation else queries
    if new:
        store(keys, rotate(new[0], *rotation) if rotation else new[0], new[2])
        store(values, new[1], new[2])
        keys, values, mask = keys[:, :, : new[2] + 1], values[:, :, : new[2] + 1], mask[..., : new[2] + 1]
    keys, values = (part.float().repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
    scores = queries.float() @ keys.mT * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask
    totals = scores.logsumexp(-1, keepdim=True)
    totals = totals if sinks is None else totals.logaddexp(sinks.float()[:, None, None])
    return ((scores - totals.where(totals != -torch.inf, 0)).exp() @ values).to(queries.dtype).transpose(1, 2)


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x) if x.stride(-1) == 1 else x.new_empty(x.shape)


def _launch(op: Any, *arguments: Any) -> None:
    ops.load_library()
    ops.call(op, *arguments)
