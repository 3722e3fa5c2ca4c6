"""Quantized linear layers with fused CUDA kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from qlinear.integrations import registration
from qlinear.layer import QuantLinear
from qlinear.matmul import scaled_mm
from qlinear.quantize.model import quantize_model

if TYPE_CHECKING:
    from qlinear.integrations.loading import from_pretrained as from_pretrained
    from qlinear.integrations.quantizer import QuantizationConfig as QuantizationConfig

__all__ = ["QuantLinear", "quantize_model", "scaled_mm"]
_WITH_TRANSFORMERS = {"from_pretrained": "loading", "QuantizationConfig": "quantizer"}  # which is optional, and slow

registration.register_with_transformers()


def __getattr__(name: str) -> Any:
    if name not in _WITH_TRANSFORMERS:
        raise AttributeError(f"module 'qlinear' has no attribute {name!r}")
    registration.require_transformers()
    return getattr(importlib.import_module(f"qlinear.integrations.{_WITH_TRANSFORMERS[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_WITH_TRANSFORMERS]
