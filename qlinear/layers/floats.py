"""Recognizes the float modules that a QuantLinear can stand in for."""

import sys

from torch import Tensor, nn

from qlinear.layers.dispatch import unhooked_forward
from qlinear.weight import real_tensor

PLAIN_SUBCLASSES = ("FalconLinear",)  # transformers' own, whose forward computes just what nn.Linear's does


def linear_base(module: object) -> type[nn.Module] | None:
    """nn.Linear or transformers' Conv1D, whichever `module` is an instance of."""
    # A Conv1D can exist only where transformers is imported already, so it need not be a dependency.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)


def is_conv1d(module: object) -> bool:
    return linear_base(module) not in (None, nn.Linear)


def weight_shape(module: nn.Module) -> tuple[int, int]:
    """(N, K). A Conv1D stores the transpose."""
    rows, columns = module.get_parameter("weight").shape
    return (columns, rows) if is_conv1d(module) else (rows, columns)


def has_own_forward(module: nn.Module, base: type[nn.Module]) -> bool:
    usual = type(module) if type(module).__name__ in PLAIN_SUBCLASSES else base
    return getattr(unhooked_forward(module), "__func__", None) is not usual.forward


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
