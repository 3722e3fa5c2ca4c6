"""Schemes: how weights and activations are quantized. Presets are the files of quant_configs/."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

from qlinear.number_types import FP4_GROUPS, Number

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

ALL = -1  # as a group size or a block height: one scale spans the whole dimension
OPTIONS = ("group_size", "block_rows", "symmetric", "symmetric_activations")


def count_of(length: int, size: int) -> int:
    """How many groups or blocks cover a dimension."""
    return 1 if size == ALL else -(-length // size)


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    weights: Number
    group_size: int  # columns that share a scale, or ALL
    symmetric: bool  # whether quantizing a float weight leaves out zero points
    block_rows: int = 1  # rows that share a scale, or ALL
    activations: Number | None = None  # None leaves them 16-bit
    activation_scope: str = "token"  # what shares a dynamic scale: "token", "group" (128 columns of one) or "tensor"
    symmetric_activations: bool = True  # whether dynamic quantization leaves out zero points

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", Number(self.weights))  # presets give names
        object.__setattr__(self, "activations", self.activations and Number(self.activations))
        for option in OPTIONS:
            kind = bool if option.startswith("symmetric") else int
            if type(value := getattr(self, option)) is not kind:
                raise TypeError(f"{option} must be {'a bool' if kind is bool else 'an int'}, not {value!r}")
        if self.weights.is_fp4:
            if (self.group_size, self.symmetric) != (size := FP4_GROUPS[self.weights], True):
                raise ValueError(f"{self.name} always has a group_size of {size}, and is always symmetric")
        elif self.group_size != ALL and (self.group_size < 32 or self.group_size.bit_count() != 1):
            raise ValueError(
                f"group_size must be 32, 64, 128, a larger power of two, or -1 (per channel), not {self.group_size}"
            )
        if self.block_rows != ALL and self.block_rows < 1:
            raise ValueError(f"block_rows must be positive, or -1 (all rows), not {self.block_rows}")
        if self.is_blockwise and self.group_size not in (128, ALL):
            raise ValueError(f"{self.name} takes a group_size of 128 or -1 (per channel), not {self.group_size}")
        if self.is_blockwise and not self.symmetric:
            raise ValueError(f"{self.name} has no weight zero points; w8a16 and the w4 schemes do")
        if not self.is_blockwise and self.block_rows != 1:
            raise ValueError(f"{self.name} has a scale for every row, so block_rows must be 1")
        if self.activation_scope not in self.weights.scopes:
            raise ValueError(f"{self.weights} weights cannot take an activation scale per {self.activation_scope}")
        if not self.symmetric_activations and not (self.activations and self.activations.is_integer):
            raise ValueError(f"only int8 activations can have zero points, and {self.name} has none")

    @property
    def is_blockwise(self) -> bool:
        return self.weights.is_blockwise(self.activations)

    def stored_bytes(self, n: int, k: int) -> int:
        """Roughly, for an [n, k] weight."""
        groups = count_of(n, self.block_rows) * count_of(k, self.group_size)
        group_bytes = 1 if self.weights.is_fp4 else 4 if self.is_blockwise else 3 - self.symmetric
        return n * k * self.weights.bits // 8 + groups * group_bytes

    def __str__(self) -> str:
        if self.block_rows == 1:
            return f"{self.name}, " + ("per channel" if self.group_size == ALL else f"groups of {self.group_size}")
        if self.block_rows == self.group_size == ALL:
            return f"{self.name}, one scale"
        return f"{self.name}, blocks of {self.block_rows} x {self.group_size}"


@functools.cache
def presets() -> dict[str, Scheme]:
    package = Path(__file__).parent
    installed = package / "quant_configs"
    folder = installed if installed.is_dir() else package.parent / "quant_configs"
    return {path.stem: Scheme(path.stem, **tomllib.loads(path.read_text())) for path in sorted(folder.glob("*.toml"))}


def load_scheme(scheme: str | Scheme, **overrides: Any) -> Scheme:
    """The named preset with `overrides` applied. An override of None keeps the preset's value."""
    if isinstance(scheme, str):
        if scheme not in presets():
            raise ValueError(f"unknown scheme {scheme!r}; the presets are {', '.join(sorted(presets()))}")
        scheme = presets()[scheme]
    elif not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a preset's name, such as 'w4a16', not {type(scheme).__name__}")
    return dataclasses.replace(scheme, **given_options(overrides))


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    if unknown := [key for key in options if key not in OPTIONS]:
        raise TypeError(f"unknown option {unknown[0]!r}; a scheme's options are {', '.join(OPTIONS)}")
    return {key: value for key, value in options.items() if value is not None}
