"""`merge_and_unload` on quantized layers. Rounding would erase most of an adapter, so merged layers become float."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear
from qlinear.models.restore import expand_layers, float_linear
from qlinear.notices import some_of


def merge_and_unload(
    original: Callable[..., nn.Module],
    tuner: Any,
    progressbar: bool = False,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> nn.Module:
    from qlinear.hf.dequantize import settle

    model, expanded, swapped = tuner.model, list[str](), dict[Any, QuantLinear]()
    try:
        with torch.no_grad():
            for name, wrapper in [*model.named_modules()]:
                if isinstance(wrapper, BaseTunerLayer) and _has_any(wrapper, adapter_names):
                    expanded += [name] * _expand_base(wrapper, swapped)
        original(tuner, progressbar=progressbar, safe_merge=safe_merge, adapter_names=adapter_names)
    finally:
        for wrapper, layer in swapped.items():  # which matters to those that PEFT did not get to
            wrapper.base_layer = layer
        settle(model)
    if expanded:
        warnings.warn(
            "qlinear: the merged layers are now float, since rounding them would lose the adapter. To quantize them "
            f"again, save the model and run `qlinear quantize` on it{some_of(expanded)}",
            stacklevel=3,
        )
    return model  # type: ignore[no-any-return]


def _has_any(wrapper: Any, adapter_names: list[str] | None) -> bool:
    held = {name for kind in wrapper.adapter_layer_names for name in getattr(wrapper, kind, ())}
    return not held.isdisjoint(wrapper.active_adapters if adapter_names is None else adapter_names)


def _expand_base(wrapper: Any, swapped: dict[Any, QuantLinear]) -> bool:
    """Whether it was quantized."""
    if isinstance(base := wrapper.get_base_layer(), QuantLinear):
        swapped[wrapper], wrapper.base_layer = base, float_linear(base).requires_grad_(False)
        return True
    if isinstance(base, QuantExperts) and any(isinstance(one, QuantLinear) for one in base.layers().values()):
        expand_layers(base)
        base.requires_grad_(False)
        return True
    return False
