"""What a reader reads from: named tensors, whose types and shapes are known before their values are fetched."""

import math
import re
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.formats.settings import CheckpointError

FLOATS = ("BF16", "F16", "F32", "F64")  # as safetensors names them
DTYPES: dict[str, torch.dtype] = {
    **dict(zip(FLOATS, (torch.bfloat16, torch.float16, torch.float32, torch.float64), strict=True)),
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{"U8": torch.uint8, "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # the first number in the name; BOOL has none
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


class TensorSource(ABC):
    entries: dict[str, Entry]

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    @abstractmethod
    def error(self, name: str, cause: str) -> CheckpointError:
        """Says where the tensor is, or should be."""
