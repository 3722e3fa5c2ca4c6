"""Quantized linear layers with fused CUDA kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from qlinear.api import quantize_model
from qlinear.integrations import registration
from qlinear.layer import QuantLinear
from qlinear.matmul import scaled_mm

if TYPE_CHECKING:
    from qlinear.acceleration.model import accelerate as accelerate
    from qlinear.integrations.loading import from_pretrained as from_pretrained
    from qlinear.integrations.quantizer import QuantizationConfig as QuantizationConfig
    from qlinear.integrations.quantizing import quantize_checkpoint as quantize_checkpoint

__all__ = ["QuantLinear", "quantize_model", "scaled_mm"]
# These need transformers, which is optional and slow to import.
_WITH_TRANSFORMERS = {
    "accelerate": "acceleration.model",
    "from_pretrained": "integrations.loading",
    "quantize_checkpoint": "integrations.quantizing",
    "QuantizationConfig": "integrations.quantizer",
}

registration.register()


def __getattr__(name: str) -> Any:
    if name not in _WITH_TRANSFORMERS:
        raise AttributeError(f"module 'qlinear' has no attribute {name!r}")
    registration.require_transformers()
    return getattr(importlib.import_module(f"qlinear.{_WITH_TRANSFORMERS[name]}"), name)


def __dir__() -> list[str]:
    """help() fetches every name that is listed here."""
    try:
        return [*globals(), *filter(__getattr__, _WITH_TRANSFORMERS)]
    except ImportError:
        return list(globals())
