"""What lies between the linear layers of a decoder block, each piece compiled into a kernel or two.

All blocks share these few small graphs, which compile in seconds where a whole model takes minutes. They call the
model's own norms and activation. Tensors are [tokens, ...].
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


def fused(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compiles `function` for any number of tokens. Its first argument must be a tensor; on a CPU it runs as it is."""
    compiled: Callable[..., Result] = torch.compile(function)

    @functools.wraps(function)
    def run(*arguments: Any) -> Result:
        nonlocal compiled
        if not arguments[0].is_cuda:
            return function(*arguments)
        for argument in arguments:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        try:
            return compiled(*arguments)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            warnings.warn(
                "qlinear: torch.compile failed, so the steps between layers run unfused. It needs Triton and a C "
                f"compiler. The cause: {str(error).strip().splitlines()[0]}",
                stacklevel=1,
            )
            compiled = function
            return function(*arguments)

    return run


@fused
def add_and_norm(hidden: Tensor, update: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
    hidden = hidden + update
    return hidden, norm(hidden)


@fused
def gate(gate_and_up: Tensor, activation: nn.Module) -> Tensor:
    gates, values = gate_and_up.chunk(2, dim=-1)
    return activation(gates) * values  # type: ignore[no-any-return]


def _heads(qkv: Tensor, cos: Tensor, sin: Tensor, attention: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values, each [tokens, heads, head size], with positions applied."""
    size = attention.head_dim
    counts = [layer.out_features // size for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    queries, keys, values = qkv.unflatten(-1, (-1, size)).split(counts, dim=1)
    if hasattr(attention, "q_norm"):
        queries, keys = attention.q_norm(queries), attention.k_norm(keys)

    def rotate(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        return heads * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]

    return rotate(queries), rotate(keys), values


heads = fused(_heads)


@fused
def store_heads(qkv: Tensor, cos: Tensor, sin: Tensor, attention: nn.Module, past: Tensor, slots: Tensor) -> Tensor:
    """Writes the keys and values into `past`, [2, batch, heads, slots, head size], and returns the queries."""
    queries, *new = _heads(qkv, cos, sin, attention)
    past.index_copy_(3, slots, torch.stack([by_head(part, past.shape[1]) for part in new]))
    return queries


def by_head(heads: Tensor, batch: int) -> Tensor:
    """Views [tokens, heads, head size] as [batch, heads, tokens of a row, head size]."""
    return torch.unflatten(heads, 0, (batch, -1)).transpose(1, 2)
