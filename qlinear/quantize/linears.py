"""Recognizes the float modules that a QuantLinear can stand in for."""

import sys

from torch import Tensor, nn

from qlinear.weight import real_tensor


def linear_base(module: object) -> type[nn.Module] | None:
    """nn.Linear or transformers' Conv1D, whichever `module` is an instance of."""
    # A Conv1D can exist only where transformers is imported already, so it need not be a dependency.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)


def has_own_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    return getattr(module.forward, "__func__", None) is not base.forward


def float_weight(module: nn.Module) -> Tensor:
    """The module's weight as [N, K]."""
    base = linear_base(module)
    if base is None:
        raise TypeError(f"expected an nn.Linear or a transformers Conv1D, not {type(module).__name__}")
    if has_own_forward(module, base):
        raise TypeError(f"this {type(module).__name__} has its own forward, which a QuantLinear would drop")
    if isinstance(module.weight, nn.parameter.UninitializedParameter):
        raise ValueError("the weight is not initialized; run the lazy module once first")
    weight = real_tensor(module.weight, "the weight")  # type: ignore[arg-type]
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise TypeError(f"the weight is {weight.dtype}; for quantized weights, use QuantLinear.from_quantized")
    if weight.numel() == 0:
        raise ValueError(f"the weight is empty: {list(weight.shape)}")
    if not weight.isfinite().all():
        raise ValueError("the weight holds NaN or infinity")
    return weight if base is nn.Linear else weight.T
