"""Quantized linear layers with fused CUDA kernels."""

from qlinear.layer import QuantLinear
from qlinear.quantize.model import quantize_model
from qlinear.matmul import scaled_mm

__all__ = ["QuantLinear", "quantize_model", "scaled_mm"]
