"""The torch ops: their schemas, their fake versions, and the compiled library behind them on a GPU."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qlinear.kernels.catalog import Gpu
from qlinear.kernels.layout import Layout

LIBRARY = Path(__file__).with_name("_library.abi3.so")
OPERANDS = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, int[] blocks, ScalarType out_dtype"

_definitions = torch.library.Library("qlinear", "DEF")
_definitions.define(
    "linear(Tensor x, Tensor codes, Tensor groups, Tensor? channels, Tensor? columns, Tensor? input_range, "
    "Tensor? bias, str layout, str plan) -> Tensor"
)
_definitions.define(f"planned_scaled_mm({OPERANDS}, str plan) -> Tensor")
_definitions.define("describe_gpu(int device) -> int[]")
_definitions.define("rehearse(str layout, int m, str plan, int[] gpu) -> int[]")

linear = torch.ops.qlinear.linear.default
planned_scaled_mm = torch.ops.qlinear.planned_scaled_mm.default


class KernelsUnavailableError(RuntimeError):
    """This installation cannot run fused kernels on this GPU. The message gives the remedy."""


def call(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Runs `op`, and gives running out of memory back the exception type that the stable ABI takes from it."""
    try:
        return op(*arguments)
    except RuntimeError as error:
        if str(error).startswith("CUDA out of memory"):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def await_weights(device: torch.device) -> None:
    """The kernels fetch weights before the previous kernel has finished, so that one must not be writing them."""
    with torch.cuda.device(device):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()


def _fake_linear(x: Tensor, *arguments: Any) -> Tensor:
    *_, layout, _ = arguments
    return x.new_empty(*x.shape[:-1], Layout.from_text(layout).n)


_definitions.impl("linear", torch.library.fallthrough_kernel, "Autograd")  # gradients.py wraps the op instead
torch.library.register_fake("qlinear::linear", _fake_linear, lib=_definitions)


@functools.cache
def load_library() -> None:
    if not LIBRARY.exists():
        raise KernelsUnavailableError(
            "qlinear was installed without its CUDA kernels, because nvcc was not found or QLINEAR_ARCHS was 'none'. "
            "Install the CUDA toolkit (12.5 or later), put nvcc on PATH or set CUDA_HOME, and install qlinear again "
            "with `pip install --force-reinstall --no-deps --no-cache-dir`, or run `make build` in a checkout."
        )
    try:
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        raise KernelsUnavailableError(
            f"qlinear's kernels do not load under torch {torch.__version__}; install a CUDA build of torch 2.10 or "
            f"later, or rebuild qlinear on this machine. The cause: {error.__cause__ or error}"
        ) from error


@functools.cache
def describe_gpu(index: int) -> Gpu:
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        raise KernelsUnavailableError(
            f"qlinear's kernels need an NVIDIA Ampere GPU or newer, not {torch.cuda.get_device_name(index)}. "
            "With float32 input, the layer runs here on its slow PyTorch reference."
        )
    load_library()
    sm_count, shared_bytes, hopper, fp8, *clusters = torch.ops.qlinear.describe_gpu(index)
    architecture = "90a" if hopper else "89" if fp8 else "80"
    return Gpu(sm_count, shared_bytes, architecture, tuple(clusters), torch.cuda.get_device_capability(index))


@functools.cache
def has_kernels(index: int) -> bool:
    try:
        return bool(describe_gpu(index))
    except KernelsUnavailableError:
        return False
