"""Backward through a quantized layer, whose weight is frozen and never whole as floats."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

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
        ctx.save_for_backward(packed.codes, packed.groups, packed.columns)  # an offloaded layer is empty by then
        return differentiable_output(layer._multiply(x, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        for_input, for_bias, _ = ctx.needs_input_grad
        codes, groups, columns = ctx.saved_tensors
        multiply = _opaque_input_gradient if torch.compiler.is_compiling() else _input_gradient
        return (
            multiply(grad, codes, groups, columns, list(ctx.layout)) if for_input else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
            None,
        )


def differentiable_output(y: Tensor) -> Tensor:
    """For an autograd.Function to return. Compiled by torch 2.11, one whose last step hands back its own argument
    (an in-place op, or a `.contiguous()` with nothing to do) silently gets a gradient of zero."""
    return y.clone() if torch.compiler.is_compiling() else y


def _input_gradient(grad: Tensor, codes: Tensor, groups: Tensor, columns: Tensor | None, layout: list[int]) -> Tensor:
    """grad @ W, summed in float32 over chunks of W's rows."""
    packed, total = PackedWeight(codes, groups, None, columns, None, Layout(*layout)), None
    with torch.autocast(grad.device.type, enabled=False):
        for rows, chunk in _row_chunks(packed):
            term = grad[..., rows] @ unpack(chunk).dequantize().to(grad.dtype)
            total = term if total is None else total.to(torch.promote_types(grad.dtype, torch.float32)).add_(term)
    assert total is not None
    return total.to(grad.dtype)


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
_definitions.define("input_gradient(Tensor grad, Tensor codes, Tensor groups, Tensor? columns, int[] layout) -> Tensor")
_definitions.impl("input_gradient", _input_gradient, "CompositeExplicitAutograd")
_opaque_input_gradient = torch.ops.qlinear.input_gradient.default


@torch.library.register_fake("qlinear::input_gradient", lib=_definitions)
def _fake_input_gradient(grad: Tensor, *arguments: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], Layout(*arguments[-1]).k)
