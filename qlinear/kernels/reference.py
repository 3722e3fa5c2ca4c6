"""The layer in plain PyTorch: what runs where no kernel does, and what the kernels must match."""

import torch
from torch import Tensor

from qlinear.activations import Activations, StaticRange
from qlinear.kernels.layout import SCOPES, PackedWeight, unpack


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> Tensor:
    """Multiplies by the exact weights in float32 (float64 for such input), and rounds once."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = unpack(packed).dequantize().to(dtype)
    values = quantized_input(x.contiguous(), packed)  # or the order of the sums would depend on the strides
    with torch.autocast(x.device.type, enabled=False):
        y = torch.nn.functional.linear(values.to(dtype), weight, None if bias is None else bias.to(dtype))
    return y.to(x.dtype).contiguous()


def quantized_input(x: Tensor, packed: PackedWeight) -> Tensor:
    layout, bits = packed.layout, packed.input_range
    if layout.inputs is None:
        return x
    static = None if bits is None else StaticRange(*bits.view(torch.float32))  # as tensors, so that no GPU is awaited
    return Activations(layout.inputs, SCOPES[layout.scope], not layout.asymmetric, static).apply(x.float())
