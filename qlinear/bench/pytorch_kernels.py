"""PyTorch's own kernel for a scheme, where it has one, on random operands.

8-bit activations come to it quantized already, so its time leaves out work that qlinear's includes.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from qlinear.bench.timing import cold_copies, microseconds
from qlinear.number_types import Number
from qlinear.scheme import ALL, Scheme, count_of

Multiply = Callable[..., Tensor]  # (x, *weights)


class _Layer(nn.Module):
    def __init__(self, multiply: Multiply, weights: list[Tensor]) -> None:
        super().__init__()
        self.multiply, self.weights = (
            multiply,
            nn.ParameterList(nn.Parameter(w, requires_grad=False) for w in weights),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, *self.weights)


def pytorch_microseconds(scheme: Scheme, n: int, x: Tensor, spaced: bool) -> float | None:
    """None where PyTorch has no such kernel, or refuses these sizes or this GPU."""
    makers = {(Number.INT4, None): _int4, (Number.E4M3, Number.E4M3): _fp8, (Number.INT8, Number.INT8): _int8}
    if (make := makers.get((scheme.weights, scheme.activations))) is None:
        return None
    try:
        x, layer = make(scheme, n, x)
        layer(x)
    except (RuntimeError, ValueError):
        return None
    return microseconds(cold_copies(layer), x, spaced)


def _int4(scheme: Scheme, n: int, x: Tensor) -> tuple[Tensor, _Layer]:
    k, size = x.shape[1], scheme.group_size
    pairs = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=x.device)
    weights = [torch.ops.aten._convert_weight_to_int4pack(pairs, 8), x.new_empty(k // size, n, 2).normal_()]
    return x, _Layer(lambda x, codes, groups: torch.ops.aten._weight_int4pack_mm(x, codes, size, groups), weights)


def _fp8(scheme: Scheme, n: int, x: Tensor) -> tuple[Tensor, _Layer]:
    (m, k), dtype, fp8 = x.shape, x.dtype, scheme.weights.dtype

    def scales(rows: int, block_rows: int) -> Tensor:
        return torch.ones(count_of(rows, block_rows), count_of(k, scheme.group_size), device=x.device)

    x_scales = scales(m, ALL if scheme.activation_scope == "tensor" else 1).T.contiguous().T
    weights = [x.new_empty(n, k).normal_().to(fp8), scales(n, scheme.block_rows)]
    return x.to(fp8), _Layer(lambda x, w, s: torch._scaled_mm(x, w.T, x_scales, s.T, out_dtype=dtype), weights)


def _int8(scheme: Scheme, n: int, x: Tensor) -> tuple[Tensor, _Layer]:
    """This one does not even scale its sums."""
    weight = (32 * x.new_empty(n, x.shape[1]).normal_()).to(torch.int8)
    return (32 * x).to(torch.int8), _Layer(lambda x, w: torch._int_mm(x, w.T), [weight])
