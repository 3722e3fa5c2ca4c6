"""The layer on a CPU: the kernels of csrc/cpu, and the choice between them. They compute in float32."""

import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

from qlinear.kernels import reference
from qlinear.kernels.layout import PackedWeight

LIBRARY = Path(__file__).with_name("_cpu.abi3.so")
DIRECT, GEMM, REFERENCE = KERNELS = "cpu-direct", "cpu-gemm", "reference"
MOST_DIRECT_TOKENS = 16
SCRATCH_ELEMENTS, SCRATCH_ROWS = 1 << 20, 256  # of weights that are expanded at a time; and the unit of their rows
HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

_WEIGHT = "Tensor codes, Tensor groups, Tensor? channels, Tensor? columns"
_definitions = torch.library.Library("qlinear", "FRAGMENT")
for _schema in (
    f"cpu_direct(Tensor x, {_WEIGHT}, Tensor? input_range, Tensor? bias, int[] layout, bool has_avx2) -> Tensor",
    f"cpu_arrange(Tensor x, {_WEIGHT}, Tensor? input_range, int[] layout, bool has_avx2) -> Tensor",
    f"cpu_expand({_WEIGHT}, int[] layout, int start, int count, bool has_avx2) -> Tensor",
):
    _definitions.define(_schema)
_direct = torch.ops.qlinear.cpu_direct.default


@functools.cache
def has_kernels() -> bool:
    try:
        torch.ops.load_library(str(LIBRARY))
    except OSError as error:
        warnings.warn(
            "qlinear: the CPU kernels are missing or do not load, so layers run on the slow PyTorch reference. Install "
            f"g++, and then qlinear again with `pip install --force-reinstall --no-deps --no-cache-dir`. {error}",
            stacklevel=1,
        )
        return False
    return True


def kernel_for(tokens: int, dtype: torch.dtype | None, forced: str) -> str:
    if dtype is torch.float64 or not has_kernels():
        return REFERENCE
    return forced if forced in KERNELS else (DIRECT if tokens <= MOST_DIRECT_TOKENS else GEMM)


def linear(x: Tensor, packed: PackedWeight, bias: Tensor | None, forced: str = "") -> Tensor:
    if (kernel := kernel_for(x.numel() // packed.layout.k, x.dtype, forced)) == REFERENCE:
        return reference.linear(x, packed, bias)
    floats, bias = x.float().contiguous(), None if bias is None else bias.float().contiguous()
    if kernel == DIRECT:
        return _direct(floats, *packed[:-1], bias, packed.layout, HAS_AVX2).to(x.dtype)  # type: ignore[no-any-return]
    return _gemm(floats, packed, bias).to(x.dtype)


def _gemm(x: Tensor, packed: PackedWeight, bias: Tensor | None) -> Tensor:
    """Expands some rows at a time, for torch's own product."""
    rows, n = torch.ops.qlinear.cpu_arrange(x, *packed, HAS_AVX2), packed.layout.n
    y, count = x.new_empty(*x.shape[:-1], n), SCRATCH_ROWS * -(-SCRATCH_ELEMENTS // (SCRATCH_ROWS * rows.shape[1]))
    for index, part in enumerate(y.view(-1, n).split(count, dim=1)):
        weight = torch.ops.qlinear.cpu_expand(*packed[:4], packed.layout, index * count, count, HAS_AVX2)
        torch.mm(rows, weight[: part.shape[1]].T, out=part)
    return y if bias is None else y.add_(bias)
