"""Loads the kernels of csrc/cpu, and chooses between them. They compute in float32."""

import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor

from qlinear.kernels import ops, reference
from qlinear.kernels.layout import PackedWeight

LIBRARY = Path(__file__).with_name("_cpu.abi3.so")
DIRECT, GEMM, REFERENCE = KERNELS = "cpu-direct", "cpu-gemm", "reference"
MOST_DIRECT_TOKENS = {None: 64, DIRECT: sys.maxsize, GEMM: 0}  # by the kernel that is forced
ALLOWS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def _load_library() -> bool:
    try:
        torch.ops.load_library(str(LIBRARY))
    except OSError:
        return False
    return True


HAS_KERNELS = _load_library()  # at once, since an exported program calls the op without building a layer


def plan_for(forced: str | None = None, invariant: bool = False) -> str:
    """What csrc/cpu/linear.cpp reads. Empty for the reference."""
    if forced == REFERENCE or not HAS_KERNELS:
        return ""
    return f"{MOST_DIRECT_TOKENS.get(DIRECT if invariant else forced, MOST_DIRECT_TOKENS[None])} {ALLOWS_AVX2:d}"


def kernel_for(tokens: int, dtype: torch.dtype | None, plan: str) -> str:
    if dtype is torch.float64 or not plan:
        return REFERENCE
    return DIRECT if tokens <= int(plan.split()[0]) else GEMM


def linear(x: Tensor, packed: PackedWeight, bias: None, invariant: bool) -> Tensor:
    """For a weight that is no layer's own."""
    if x.dtype is torch.float64 or not (plan := plan_for(invariant=invariant)):
        return by_reference(x, packed, bias, invariant)
    return ops.linear(x, *packed[:-1], bias, packed.layout.as_text(), plan)  # type: ignore[no-any-return]


def by_reference(x: Tensor, packed: PackedWeight, bias: Tensor | None, invariant: bool) -> Tensor:
    _report_if_missing()
    return reference.linear(x, packed, bias, invariant)


@torch.compiler.assume_constant_result  # so that it runs while tracing, where a warning would break the graph
def _report_if_missing() -> None:
    if not HAS_KERNELS:
        warnings.warn(
            "qlinear: the CPU kernels are missing or do not load, so layers run on the slow PyTorch reference. Install "
            "g++, and then qlinear again with `pip install --force-reinstall --no-deps --no-cache-dir`",
            stacklevel=1,
        )
