"""The layer in plain PyTorch: what runs on a CPU or on float32 input, and what the kernels must match."""

import torch
from torch import Tensor

from qlinear.kernels.layout import PackedWeight, unpack


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> Tensor:
    """Multiplies by the exact weights in float32 (float64 for such input), and rounds once."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = unpack(packed).dequantize().to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        y = torch.nn.functional.linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))
    return y.to(x.dtype).contiguous()
