"""The op for a block of experts: its gate, its schema and its reference. csrc/common/experts.h has the steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from qlinear.kernels import reference
from qlinear.kernels.layout import Layout, PackedWeight, unpack

MOST_EXPERTS = 1024
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")  # numbered as in csrc/common/experts.h, like the next
ORDERS = ("halves", "interleaved", "ungated")


@dataclass(frozen=True)
class Gate:
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + offset), where SiLU is x * sigmoid(alpha * x)."""

    activation: str = "silu"
    order: str = "halves"  # of the gate's and the up projection's rows, with the gate first
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0
    weighs_inputs: bool = False  # whether a routing weight multiplies the expert's input, and not its output

    def __post_init__(self) -> None:
        for name, allowed in (("activation", ACTIVATIONS), ("order", ORDERS)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)!r}")
        if not (self.limit > 0 and math.isfinite(self.alpha) and math.isfinite(self.offset)):
            raise ValueError(f"limit must be positive, and alpha and offset finite, not as in {self}")
        if (self.alpha != 1 and self.activation != "silu") or (self.offset and self.order == "ungated"):
            raise ValueError(f"alpha is only for silu, and offset only for gated experts, not as in {self}")

    def arguments(self) -> tuple[Any, ...]:
        numbers = map(float, (self.limit, self.alpha, self.offset))
        return ACTIVATIONS.index(self.activation), ORDERS.index(self.order), *numbers, bool(self.weighs_inputs)

    def __call__(self, joined: Tensor) -> Tensor:
        if self.order == "ungated":
            return self._activated(joined)
        gate, up = joined.chunk(2, -1) if self.order == "halves" else (joined[:, 0::2], joined[:, 1::2])
        return self._activated(gate) * (up.clamp(-self.limit, self.limit) + self.offset)

    def _activated(self, x: Tensor) -> Tensor:
        x = x.clamp(max=self.limit)
        if self.activation == "silu":
            return x * torch.sigmoid(self.alpha * x)
        if self.activation == "relu2":
            return x.relu().square()
        return gelu(x, approximate="tanh" if self.activation == "gelu_tanh" else "none")


def _projection(name: str) -> str:
    tensors = f"Tensor {name}_codes, Tensor {name}_groups, Tensor? {name}_channels, Tensor? {name}_bias"
    return f"{tensors}, str {name}_layout, str {name}_plan"


_definitions = torch.library.Library("qlinear", "FRAGMENT")
_definitions.define(
    f"experts(Tensor x, Tensor index, Tensor weights, {_projection('up')}, {_projection('down')}, int count, "
    "int activation, int order, float limit, float alpha, float offset, bool weighs_inputs) -> Tensor"
)
op = torch.ops.qlinear.experts.default


def by_reference(x: Tensor, index: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    """Takes the op's arguments. Like the kernels, it rounds to x's type on both sides of each multiplication."""
    up, down, (count, activation, order, *rest) = arguments[:6], arguments[6:12], arguments[12:]
    gate = Gate(ACTIVATIONS[activation], ORDERS[order], *rest)
    exact, (tokens, top_k), hidden = torch.promote_types(x.dtype, torch.float32), index.shape, x.shape[1]
    pairs = ((index >= 0) & (index < count)).flatten().nonzero()[:, 0]
    experts, factors = index.flatten()[pairs], weights.flatten()[pairs, None].to(exact)

    def project(rows: Tensor, width: int, codes: Tensor, groups: Tensor, _: Any, bias: Any, text: str, *__: Any) -> Any:
        packed = PackedWeight(codes, groups, None, None, None, Layout.from_text(text))
        rows, height = reference.quantized_input(rows.to(x.dtype), packed).to(exact), packed.layout.n // count
        products = rows.new_empty(len(rows), height)
        for expert in experts.unique().tolist():
            weight, own = unpack(packed.rows(expert * height, (expert + 1) * height)), experts == expert
            products[own] = rows[own] @ weight.dequantize().to(exact).T
        products = products.to(x.dtype).to(exact)
        return (products if bias is None else products + bias.view(count, height)[experts])[:, :width]

    with torch.autocast(x.device.type, enabled=False):
        inputs = x[pairs // top_k] * factors if gate.weighs_inputs else x[pairs // top_k]
        joined = project(inputs, Layout.from_text(down[4]).k * (1 if gate.order == "ungated" else 2), *up)
        outputs = project(gate(joined), hidden, *down)
    terms = outputs.new_zeros(tokens * top_k, hidden)
    terms[pairs] = outputs if gate.weighs_inputs else outputs * factors
    return terms.view(tokens, top_k, hidden).sum(1).to(x.dtype)  # type: ignore[no-any-return]


_definitions.impl("experts", by_reference, "CPU")
_definitions.impl("experts", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("qlinear::experts", lambda x, *_: x.new_empty(x.shape), lib=_definitions)
