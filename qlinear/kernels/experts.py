"""The ops for a block of experts: their gate, schemas and reference. csrc/experts/steps.h has the steps."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from qlinear.kernels import cpu, reference
from qlinear.kernels.layout import Layout, PackedWeight

MOST_EXPERTS = 1024
INVARIANT = "invariant"  # in place of a plan, where no GPU kernel runs
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # numbered as in csrc/experts/steps.h


@dataclass(frozen=True)
class Gate:
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset), where SiLU is x * sigmoid(alpha * x)."""

    activation: str = "silu"
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}")
        if not (self.limit > 0 and math.isfinite(self.alpha) and math.isfinite(self.offset)):
            raise ValueError(f"limit must be positive, and alpha and offset finite, not as in {self}")
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"alpha is only for silu, not for {self.activation}")

    def arguments(self) -> tuple[int, float, float, float]:
        return ACTIVATIONS.index(self.activation), float(self.limit), float(self.alpha), float(self.offset)

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        """In float32 at least, with one rounding."""
        x = _widened(gate).clamp(max=self.limit)
        if self.activation == "silu":
            x = x * torch.sigmoid(self.alpha * x)
        elif self.activation == "relu2":
            x = x.relu().square()
        else:
            x = gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none")
        return (x if up is None else x * (_widened(up).clamp(-self.limit, self.limit) + self.offset)).to(gate.dtype)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def expert_weight(joined: PackedWeight, count: int, expert: int) -> PackedWeight:
    """A view of one of `count` weights that are joined along N, each with its own column order and static range."""
    height = joined.layout.n // count
    columns, static = (one if one is None else one[expert] for one in (joined.columns, joined.input_range))
    return joined.rows(expert * height, (expert + 1) * height)._replace(columns=columns, input_range=static)


def _projection(prefix: str) -> str:
    optional = ", ".join(f"Tensor? {prefix}{name}" for name in ("channels", "columns", "input_range", "bias"))
    return f"Tensor {prefix}codes, Tensor {prefix}groups, {optional}, str {prefix}layout, str {prefix}plan"


_definitions = torch.library.Library("qlinear", "FRAGMENT")
_definitions.define(f"routed_linear(Tensor x, Tensor index, {_projection('')}, int count) -> Tensor")
_definitions.define(
    f"experts(Tensor x, Tensor index, Tensor weights, {_projection('up_')}, {_projection('down_')}, int count, "
    "int activation, float limit, float alpha, float offset, bool is_gated, bool weighs_inputs, "
    "int most_direct_pairs) -> Tensor"
)
routed_linear = torch.ops.qlinear.routed_linear.default
whole_block = torch.ops.qlinear.experts.default


def _products(rows: Tensor, experts: Tensor, count: int, *arguments: Any) -> Tensor:
    """Of each row with its expert's weight, or zeros. Like the kernels, it rounds to the rows' type before the bias."""
    *buffers, bias, layout, plan = arguments
    joined = PackedWeight._make([*buffers, Layout.from_text(layout)])
    linear = cpu.linear if rows.is_cpu else reference.linear
    products = _widened(rows.new_zeros(len(rows), joined.layout.n // count))
    for expert in experts[(experts >= 0) & (experts < count)].unique().tolist():
        own = experts == expert
        y = linear(rows[own], expert_weight(joined, count, expert), None, plan == INVARIANT)
        products[own] = _widened(y) + (0 if bias is None else bias.view(count, -1)[expert])
    return products


def routed_linear_in_torch(x: Tensor, index: Tensor, *arguments: Any) -> Tensor:
    rows = x.repeat_interleave(index.shape[1], 0)
    products = _products(rows, index.flatten(), arguments[-1], *arguments[:-1])
    return torch.unflatten(products, 0, index.shape).to(x.dtype)


def whole_block_in_torch(x: Tensor, index: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    up, down, (count, activation, *numbers, is_gated, weighs_inputs) = arguments[:8], arguments[8:16], arguments[16:-1]
    factors = _widened(weights.where((index >= 0) & (index < count), 0))[..., None]
    rows = (x[:, None] * factors).to(x.dtype).flatten(0, 1) if weighs_inputs else x.repeat_interleave(index.shape[1], 0)
    halves = _products(rows, index.flatten(), count, *up).chunk(2 if is_gated else 1, 1)
    gate, invariant = Gate(ACTIVATIONS[activation], *numbers), up[-1] == INVARIANT
    inner = gated(gate, [half[:, : Layout.from_text(down[6]).k] for half in halves], invariant)
    products = _products(inner.to(x.dtype), index.flatten(), count, *down)[:, : x.shape[1]]
    terms = torch.unflatten(products, 0, index.shape)
    return added_up(terms if weighs_inputs else terms * factors, invariant).to(x.dtype)


def gated(gate: Callable[..., Tensor], products: Sequence[Tensor], invariant: bool) -> Tensor:
    """On a CPU, torch's own kernels compute the elements after the last whole vector in another way."""
    if invariant and products[0].is_cpu and not torch.compiler.is_compiling() and len(products[0]):
        return torch.cat([gate(*rows) for rows in zip(*(part.split(1) for part in products), strict=True)])
    return gate(*products)


def added_up(terms: Tensor, invariant: bool) -> Tensor:
    """Over each token's experts. The order of torch's own sum depends on the count of tokens."""
    return functools.reduce(torch.add, _widened(terms).unbind(1)) if invariant else terms.sum(1)


def _fake_routed_linear(x: Tensor, index: Tensor, *arguments: Any) -> Tensor:
    *_, layout, _, count = arguments
    return x.new_empty(*index.shape, Layout.from_text(layout).n // count)


for _name, _on_cpu, _fake in (
    ("routed_linear", routed_linear_in_torch, _fake_routed_linear),
    ("experts", whole_block_in_torch, lambda x, *_: x.new_empty(x.shape)),
):
    _definitions.impl(_name, _on_cpu, "CPU")
    _definitions.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"qlinear::{_name}", _fake, lib=_definitions)
