"""Backward through a quantized layer or a projection of experts, whose weight is frozen and never whole as floats."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qlinear.kernels.experts import expert_weight
from qlinear.kernels.layout import Layout, PackedWeight, unpack
from qlinear.kernels.tiling import STRIP

CHUNK_ELEMENTS = 1 << 24  # of the weight, expanded at a time. Bounds the scratch, whatever the layer's size.


class FrozenWeight(torch.autograd.Function):
    """Passes gradients to the bias, and to the input straight through its quantization.

    Kept off the op, where it would slow down every call.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        packed = layer.packed
        ctx.layout = packed.layout
        # Tensors, since an offloaded layer is empty by then.
        ctx.save_for_backward(packed.codes, packed.groups, packed.channels, packed.columns)
        return differentiable_output(layer.multiply(x, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        for_input, for_bias, _ = ctx.needs_input_grad
        multiply = _opaque_input_gradient if torch.compiler.is_compiling() else _input_gradient
        return (
            multiply(grad, *ctx.saved_tensors, list(ctx.layout)) if for_input else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
            None,
        )


class FrozenExperts(torch.autograd.Function):
    """The same for a GroupedLinear's rows."""

    @staticmethod
    def forward(ctx: Any, grouped: Any, rows: Tensor, index: Tensor) -> Tensor:
        packed = grouped.packed
        ctx.sizes = list(packed.layout), grouped.count
        ctx.save_for_backward(index, packed.codes, packed.groups, packed.channels, packed.columns)
        return grouped.multiply(rows, index).clone()  # type: ignore[no-any-return]  # which would be a view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:  # type: ignore[override]
        multiply = _opaque_rows_gradient if torch.compiler.is_compiling() else _rows_gradient
        return None, multiply(grad, *ctx.saved_tensors, *ctx.sizes), None


def differentiable_output(y: Tensor) -> Tensor:
    """For an autograd.Function to return. Compiled by torch 2.11, one whose last step hands back its own argument
    (an in-place op, or a `.contiguous()` with nothing to do) silently gets a gradient of zero."""
    return y.clone() if torch.compiler.is_compiling() else y


def _weight_from(*arguments: Any) -> PackedWeight:
    *buffers, layout = arguments
    return PackedWeight._make([*buffers, None, Layout(*layout)])


def _input_gradient(grad: Tensor, *weight: Any) -> Tensor:
    """grad @ W, summed in float32 over chunks of W's rows."""
    packed, total = _weight_from(*weight), None
    with torch.autocast(grad.device.type, enabled=False):
        for rows, chunk in _row_chunks(packed):
            term = grad[..., rows] @ unpack(chunk).dequantize().to(grad.dtype)
            total = term if total is None else total.to(torch.promote_types(grad.dtype, torch.float32)).add_(term)
    assert total is not None
    return total.to(grad.dtype)


def _rows_gradient(grad: Tensor, index: Tensor, *arguments: Any) -> Tensor:
    """One expert at a time. A row whose index is -1 gets zeros."""
    joined, count, (ordered, order) = _weight_from(*arguments[:-1]), arguments[-1], index.sort()
    total = grad.new_zeros(len(grad), joined.layout.k)
    for expert, own in enumerate(order.split((ordered + 1).bincount(minlength=1).tolist())[1:]):
        if len(own):
            weight = expert_weight(joined, count, expert)
            total[own] = _input_gradient(grad[own], *weight[:4], weight.layout)
    return total


def _row_chunks(packed: PackedWeight) -> Iterator[tuple[slice, PackedWeight]]:
    """Views of the packed tensors, cut between strips or between blocks."""
    layout = packed.layout
    one_block = layout.block_rows >= layout.n
    unit = STRIP if layout.tiled else 1 if one_block else layout.block_rows
    height = unit * max(1, CHUNK_ELEMENTS // (unit * layout.k))
    for start in range(0, layout.n, height):
        stop = min(start + height, layout.n)
        yield slice(start, stop), packed.rows(start, stop)


# The compiler must not see inside: it would unroll the chunks, and be free to expand them all at once.
_definitions = torch.library.Library("qlinear", "FRAGMENT")
_WEIGHT = "Tensor codes, Tensor groups, Tensor? channels, Tensor? columns, int[] layout"
_definitions.define(f"input_gradient(Tensor grad, {_WEIGHT}) -> Tensor")
_definitions.define(f"rows_gradient(Tensor grad, Tensor index, {_WEIGHT}, int count) -> Tensor")
_definitions.impl("input_gradient", _input_gradient, "CompositeExplicitAutograd")
_definitions.impl("rows_gradient", _rows_gradient, "CompositeExplicitAutograd")
_opaque_input_gradient = torch.ops.qlinear.input_gradient.default
_opaque_rows_gradient = torch.ops.qlinear.rows_gradient.default


@torch.library.register_fake("qlinear::input_gradient", lib=_definitions)
def _fake_input_gradient(grad: Tensor, *arguments: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], Layout(*arguments[-1]).k)


@torch.library.register_fake("qlinear::rows_gradient", lib=_definitions)
def _fake_rows_gradient(grad: Tensor, *arguments: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], Layout(*arguments[-2]).k)
