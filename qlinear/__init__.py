"""Quantized linear layers with fused CUDA kernels."""

from qlinear.layer import QuantLinear
from qlinear.matmul import scaled_mm
from qlinear.quantize.model import quantize_model

__all__ = ["QuantLinear", "quantize_model", "scaled_mm"]
