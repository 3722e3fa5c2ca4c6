"""The layer in plain PyTorch: what runs where no kernel does, and what the kernels must match."""

import torch
from torch import Tensor

from qlinear.activations import Activations, StaticRange
from qlinear.kernels.layout import SCOPES, PackedWeight, unpack


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None, invariant: bool = False) -> Tensor:
    """Multiplies by the exact weights in float32 (float64 for such input), and rounds once."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = unpack(packed).dequantize().to(dtype)
    values = quantized_input(x.contiguous(), packed)  # or the order of the sums would depend on the strides
    values, bias = values.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        y = (_row_by_row if invariant else torch.nn.functional.linear)(values, weight, bias)
    return y.to(x.dtype).contiguous()


# An op of its own, or the compiler would unroll it for each M.
@torch.library.custom_op("qlinear::row_by_row", mutates_args=())
def _row_by_row(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A library's order of sums depends on M, and on where a row lies in memory."""
    rows = [torch.nn.functional.linear(row.clone(), weight, bias) for row in x.reshape(-1, x.shape[-1])]
    return (torch.stack(rows) if rows else x.new_empty(0)).view(*x.shape[:-1], len(weight))


_row_by_row.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)))


def quantized_input(x: Tensor, packed: PackedWeight) -> Tensor:
    layout, bits = packed.layout, packed.input_range
    if layout.inputs is None:
        return x
    static = None if bits is None else StaticRange(*bits.view(torch.float32))  # as tensors, so that no GPU is awaited
    return Activations(layout.inputs, SCOPES[layout.scope], not layout.asymmetric, static).apply(x.float())
