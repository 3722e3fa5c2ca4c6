"""The layer in plain PyTorch: what runs on a CPU or on float32 input, and what the kernels must match."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.kernels.layout import PackedWeight, Scope, Type, unpack
from qlinear.kernels.tiling import STEP
from qlinear.weight import E4M3


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> Tensor:
    """Multiplies by the exact weights in float32 (float64 for such input), and rounds once."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = unpack(packed).dequantize().to(dtype)
    x = x.contiguous()  # or the order of the sums would depend on the strides
    values = x if packed.layout.input_type == Type.NONE else quantized_input(x.float(), packed)
    with torch.autocast(x.device.type, enabled=False):
        y = torch.nn.functional.linear(values.to(dtype), weight, None if bias is None else bias.to(dtype))
    return y.to(x.dtype).contiguous()


def quantized_input(x: Tensor, packed: PackedWeight) -> Tensor:
    """What float32 `x` is worth after quantization. A row that cannot be quantized becomes NaN."""
    layout = packed.layout
    if x.numel() == 0:
        return x
    width = STEP if layout.scope == Scope.GROUP else layout.k
    runs = pad(x, (0, -layout.k % width)).unflatten(-1, (-1, width))
    if packed.input_range is not None:
        scale, zero = packed.input_range.view(torch.float32)
        scale = torch.where(runs.isnan().any(-1, keepdim=True), torch.nan, scale)
    else:
        scale, zero = _dynamic_range(runs, packed)
    if layout.input_type == Type.E4M3:
        codes = (runs / scale).clamp(-448, 448).to(E4M3).float()
    else:
        codes = (runs / scale + zero).round().clamp(-128, 127) - zero
    return torch.flatten(codes * scale, -2)[..., : layout.k]


def _dynamic_range(runs: Tensor, packed: PackedWeight) -> tuple[Tensor, Tensor]:
    layout = packed.layout
    above, below = runs.amax(-1, keepdim=True).clamp(min=0), (-runs).amax(-1, keepdim=True).clamp(min=0)
    finite = above.isfinite() & below.isfinite()
    span = above + below if layout.asymmetric else torch.maximum(above, below)
    if layout.scope == Scope.TENSOR:
        span = span.where(finite, 0).max()
    levels = 448 if layout.input_type == Type.E4M3 else 255 if layout.asymmetric else 127
    # Dividing by a tensor, since on a GPU torch turns division by a number into a product, which rounds differently.
    scale = (span / torch.full_like(span, levels)).clamp(min=torch.finfo(torch.float32).tiny).where(finite, torch.nan)
    return scale, (below / scale).round() - 128 if layout.asymmetric else torch.zeros_like(scale)
