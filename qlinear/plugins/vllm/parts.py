"""From the rows that one stored layer gives to one of vLLM's, to a module that is safe in vLLM's hands."""

from typing import Any

import torch
from torch import Tensor, nn

from qlinear.kernels.layout import SCOPES, Layout
from qlinear.kernels.packed import PackedLayer
from qlinear.layers.linear import QuantLinear
from qlinear.models.stacks import linear_from

Part = PackedLayer | Tensor


def as_module(owner: str, part: Part, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
    if not isinstance(part, PackedLayer):
        return linear_from(part, bias).requires_grad_(False)
    if _needs_token_scales(owner, part.packed.layout):
        plain: Any = part.to_plain()
        activations = plain.activations._replace(scope="token", static=None)
        part = PackedLayer.from_plain(plain._replace(activations=activations))
    return QuantLinear(*part, bias, dtype)


def _needs_token_scales(owner: str, layout: Layout) -> bool:
    """One dynamic scale for a batch would follow other requests, and the unwritten memory that pads it. And latent
    attention reads kv_b_proj's weight by multiplying an identity, whose ones a static scale would round."""
    return SCOPES[layout.scope] == "tensor" or (layout.is_static and owner.endswith("kv_b_proj"))
