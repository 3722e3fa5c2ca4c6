"""QuantExperts: all the routed experts of an MoE block, on grouped kernels."""

import contextlib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.functional import pad

from qlinear.kernels import expert_plans, experts, ops
from qlinear.kernels.catalog import Gpu, shape_of
from qlinear.kernels.experts import MOST_EXPERTS, Gate
from qlinear.kernels.families import Shape
from qlinear.kernels.tiling import STRIP
from qlinear.layers.linear import INPUT_DTYPES, KERNEL_DTYPES, QuantLinear
from qlinear.number_types import FLOAT_TYPES
from qlinear.plain import per_row
from qlinear.scheme import ALL, Scheme, load_scheme
from qlinear.weight import QuantizedWeight, checked_weight, real_tensor

Expert = QuantizedWeight | Sequence[Tensor]  # (values, scales) or (values, scales, zeros)


class QuantExperts(nn.Module):
    """y[t] = sum over j of weights[t, j] * down[e](gate(gate_up[e](x[t]))), where e = index[t, j].

    `gate_up` and `down` hold the experts' weights one after another, each padded to whole strips and blocks.
    """

    _planned_gpu: int | None

    def __init__(self, gate_up: QuantLinear, down: QuantLinear, count: int, gate: Gate) -> None:
        super().__init__()
        self.gate_up, self.down, self.num_experts, self.gate = gate_up, down, count, gate
        self._gate_arguments = gate.arguments()
        self._prepare()

    @classmethod
    def from_quantized(
        cls,
        gate_up: Sequence[Expert],
        down: Sequence[Expert],
        scheme: str | Scheme = "w4a16",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        **options: Any,
    ) -> "QuantExperts":
        """Packs the experts, on the device of their values.

        Args:
            gate_up: each expert's (values, scales) or (values, scales, zeros), as `QuantLinear.from_quantized` takes
                them. The values are [2 * inner, hidden], or [inner, hidden] for ungated experts.
            down: the same, with values of [hidden, inner].
            scheme: a preset's name.
            gate_up_bias: [experts, rows of gate_up].
            down_bias: [experts, hidden].
            options: the scheme's, such as `group_size`, and the fields of `Gate`, such as `activation`.
        """
        gate = Gate(**{one.name: options.pop(one.name) for one in fields(Gate) if one.name in options})
        scheme = load_scheme(scheme, **options)
        if not scheme.symmetric_activations:
            raise ValueError("experts take no zero points for their activations; leave out symmetric_activations")
        if not 0 < len(gate_up) == len(down) <= MOST_EXPERTS:
            counts = f"{len(gate_up)} and {len(down)}"
            raise ValueError(f"gate_up and down must list the same 1 to {MOST_EXPERTS} experts, not {counts}")
        ups, downs = _checked(gate_up, "gate_up", scheme), _checked(down, "down", scheme)
        hidden, inner = downs[0].values.shape
        if (found := list(ups[0].values.shape)) != (wanted := [inner * (1 if gate.order == "ungated" else 2), hidden]):
            raise ValueError(f"with down of {[hidden, inner]} and {gate.order=}, gate_up must be {wanted}, not {found}")
        first = _joined(ups, gate_up_bias, "gate_up_bias", scheme)
        return cls(first, _joined(downs, down_bias, "down_bias", scheme).to(first.codes.device), len(ups), gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From [tokens, hidden], with both others [tokens, top_k]. An index that is no expert's adds nothing."""
        x, up, down = hidden_states, self.gate_up, self.down
        self._check(x, top_k_index, top_k_weights)
        if x.dtype is torch.float32 and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))
        is_fused = x.is_cuda and x.dtype in KERNEL_DTYPES
        if is_fused and x.device.index != self._planned_gpu:
            self._make_plans()  # no kernels here, or a hook moved the buffers behind our back
        weights = top_k_weights.float() if is_fused and top_k_weights.dtype not in FLOAT_TYPES else top_k_weights
        arguments = [x.contiguous(), top_k_index.contiguous(), weights.contiguous()]
        for layer, plan in zip((up, down), self._plans, strict=True):
            arguments += [layer.codes, layer.groups, layer.channels, layer.bias, layer._layout_text, plan]  # type: ignore[list-item]
        if is_fused or x.is_cpu or x.is_meta:
            return ops.call(experts.op, *arguments, self.num_experts, *self._gate_arguments)
        up._report_reference()
        return experts.by_reference(*arguments, self.num_experts, *self._gate_arguments)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, {self.gate}"

    def _check(self, x: Tensor, index: Tensor, weights: Tensor) -> None:
        hidden, device = self.gate_up.in_features, self.gate_up.codes.device
        if (
            x.dtype not in INPUT_DTYPES
            or index.dtype not in (torch.int32, torch.int64)
            or not weights.is_floating_point()
        ):
            found = f"{x.dtype}, {index.dtype} and {weights.dtype}"
            raise TypeError(f"the input and the weights must be floats, and the index int32 or int64, not {found}")
        if (x.ndim, index.ndim) != (2, 2) or x.shape != (index.shape[0], hidden) or weights.shape != index.shape:
            found = f"{list(x.shape)}, {list(index.shape)} and {list(weights.shape)}"
            raise ValueError(f"the input must be [tokens, {hidden}], and the others [tokens, top_k], not {found}")
        if index.shape[1] == 0:
            raise ValueError("top_k must be at least 1; an index of -1 chooses no expert")
        if not x.device == index.device == weights.device == device:
            raise ValueError(f"the experts are on {device}; move the input, the index and the weights there")
        trained = (x, weights, self.gate_up.bias, self.down.bias) if torch.is_grad_enabled() else ()
        if forward_ad._current_level >= 0 or any(one is not None and one.requires_grad for one in trained):
            raise NotImplementedError("QuantExperts passes no gradients; call it under torch.no_grad()")

    def _target(self) -> tuple[Gpu, Shape, Shape]:
        gpu, layouts = self.gate_up._target()[0], (self.gate_up.packed.layout, self.down.packed.layout)
        up, down = (shape_of(one._replace(n=one.n // self.num_experts), one.k, gpu) for one in layouts)
        return gpu, up, down

    def _make_plans(self) -> None:
        choices = expert_plans.choose(*self._target(), self.num_experts)
        self._plans = [
            expert_plans.encode([(one.pairs, getattr(one, side)) for one in choices]) for side in ("up", "down")
        ]
        self._planned_gpu = self.gate_up.codes.device.index

    def _prepare(self) -> None:
        """Plans as soon as the weights are on a GPU, which leaves nothing for torch.compile or a capture to trip on."""
        self._plans, self._planned_gpu = ["", ""], None
        if self.gate_up.codes.is_cuda:
            with contextlib.suppress(ops.KernelsUnavailableError):  # raised again by the first call that needs them
                self._make_plans()

    def _apply(self, fn: Any, recurse: bool = True) -> "QuantExperts":
        super()._apply(fn, recurse)
        self._prepare()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()


def _checked(given: Sequence[Expert], name: str, scheme: Scheme) -> list[QuantizedWeight]:
    weights: list[QuantizedWeight] = []
    for index, expert in enumerate(given):
        try:
            weight = _as_weight(expert, scheme)
            if weights and _kind(weight) != _kind(weights[0]):
                raise ValueError(f"it has {_kind(weight)}, but the first expert has {_kind(weights[0])}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}[{index}]: {error}") from None
        weights.append(weight)
    return weights


def _as_weight(expert: Expert, scheme: Scheme) -> QuantizedWeight:
    if not isinstance(expert, QuantizedWeight):
        if isinstance(expert, Tensor) or len(expert) not in (2, 3):
            raise TypeError("an expert must be (values, scales) or (values, scales, zeros)")
        return checked_weight(expert[0], expert[1], expert[2] if len(expert) == 3 else None, None, scheme)
    weight = checked_weight(expert.values, expert.scales, expert.zeros, expert.g_idx, scheme)
    sizes = zip((weight.block_rows, weight.group_size), (expert.block_rows, expert.group_size), strict=True)
    if weight.g_idx is not None:
        raise ValueError("experts take no act-order")
    if any(ours != theirs and count > 1 for (ours, theirs), count in zip(sizes, expert.scales.shape, strict=True)):
        raise ValueError(f"its blocks of {expert.block_rows} x {expert.group_size} are not those of {scheme}")
    return weight


def _kind(weight: QuantizedWeight) -> str:
    zeros = "no" if weight.zeros is None else "float" if weight.zeros.is_floating_point() else "integer"
    values, scales = weight.values, weight.scales
    return f"values of {list(values.shape)} on {values.device}, scales of {list(scales.shape)} and {zeros} zeros"


def _joined(weights: list[QuantizedWeight], bias: Tensor | None, bias_name: str, scheme: Scheme) -> QuantLinear:
    if scheme.block_rows == ALL or weights[0].block_rows % STRIP:  # a block must not span two experts, or cut a strip
        weights = [*map(per_row, weights)]
    n, block_rows = len(weights[0].values), weights[0].block_rows
    padding = -n % max(STRIP, block_rows)

    def stacked(parts: list[Any], rows: int) -> Tensor:
        return torch.cat([pad(part, (0, 0, 0, rows)) if rows else part for part in parts])

    values = stacked([one.values.view(torch.int8) for one in weights], padding).view(scheme.weights.dtype)
    scales = stacked([one.scales for one in weights], padding if block_rows == 1 else 0)
    zeros = None if weights[0].zeros is None else stacked([one.zeros for one in weights], padding)
    if bias is not None:
        if real_tensor(bias, bias_name).shape != (len(weights), n):
            raise ValueError(f"{bias_name} must be [{len(weights)}, {n}], not {list(bias.shape)}")
        bias = pad(bias, (0, padding)).flatten()
    return QuantLinear.from_quantized(values, scales, zeros, bias, scheme)
