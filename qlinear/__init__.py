"""Quantized linear layers with fused CUDA kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from qlinear.api import quantize_model
from qlinear.hf import require_transformers
from qlinear.kernels.scaled_mm import scaled_mm
from qlinear.layers.experts import QuantExperts
from qlinear.layers.invariance import set_batch_invariant
from qlinear.layers.linear import QuantLinear
from qlinear.plugins import register

if TYPE_CHECKING:
    from qlinear.acceleration.model import accelerate as accelerate
    from qlinear.hf.load import from_pretrained as from_pretrained
    from qlinear.hf.quantizer import QuantizationConfig as QuantizationConfig
    from qlinear.offline.quantize import quantize_checkpoint as quantize_checkpoint
    from qlinear.plugins.path_loading import disable as disable
    from qlinear.plugins.path_loading import enable as enable

__all__ = ["QuantExperts", "QuantLinear", "quantize_model", "scaled_mm", "set_batch_invariant"]
# These need transformers, which is optional and slow to import.
_WITH_TRANSFORMERS = {
    "accelerate": "acceleration.model",
    "disable": "plugins.path_loading",
    "enable": "plugins.path_loading",
    "from_pretrained": "hf.load",
    "quantize_checkpoint": "offline.quantize",
    "QuantizationConfig": "hf.quantizer",
}

register.register()


def __getattr__(name: str) -> Any:
    if name not in _WITH_TRANSFORMERS:
        raise AttributeError(f"module 'qlinear' has no attribute {name!r}")
    require_transformers()
    return getattr(importlib.import_module(f"qlinear.{_WITH_TRANSFORMERS[name]}"), name)


def __dir__() -> list[str]:
    """help() fetches every name that is listed here."""
    try:
        return [*globals(), *filter(__getattr__, _WITH_TRANSFORMERS)]
    except ImportError:
        return list(globals())
