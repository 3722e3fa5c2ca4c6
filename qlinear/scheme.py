"""Schemes: how weights are quantized. Presets are the files of quant_configs/."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PER_CHANNEL = -1
CODE_RANGES = {"int4": (-8, 7)}


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    weights: str
    group_size: int  # columns that share a scale, or PER_CHANNEL
    symmetric: bool  # whether quantizing a float weight leaves out zero points

    def __post_init__(self) -> None:
        if self.weights not in CODE_RANGES:
            raise ValueError(f"weights must be one of {', '.join(CODE_RANGES)}, not {self.weights!r}")
        if type(self.symmetric) is not bool:
            raise TypeError(f"symmetric must be True or False, not {self.symmetric!r}")
        if type(self.group_size) is not int:
            raise TypeError(f"group_size must be an int, not {self.group_size!r}")
        if self.group_size != PER_CHANNEL and (self.group_size < 32 or self.group_size.bit_count() != 1):
            raise ValueError(
                f"group_size must be 32, 64, 128, a larger power of two, or -1 (per channel), not {self.group_size}"
            )

    @property
    def code_range(self) -> tuple[int, int]:
        return CODE_RANGES[self.weights]

    def __str__(self) -> str:
        return f"{self.name}, " + ("per channel" if self.group_size == PER_CHANNEL else f"groups of {self.group_size}")


@functools.cache
def _presets() -> dict[str, Scheme]:
    package = Path(__file__).parent
    installed = package / "quant_configs"
    folder = installed if installed.is_dir() else package.parent / "quant_configs"
    return {path.stem: Scheme(path.stem, **tomllib.loads(path.read_text())) for path in sorted(folder.glob("*.toml"))}


def load_scheme(scheme: str | Scheme, **overrides: Any) -> Scheme:
    """The named preset with `overrides` applied. An override of None keeps the preset's value."""
    if isinstance(scheme, str):
        if scheme not in _presets():
            raise ValueError(f"unknown scheme {scheme!r}; the presets are {', '.join(sorted(_presets()))}")
        scheme = _presets()[scheme]
    elif not isinstance(scheme, Scheme):
        raise TypeError(f"scheme must be a preset's name, such as 'w4a16', not {type(scheme).__name__}")
    options = ("group_size", "symmetric")
    if unknown := [key for key in overrides if key not in options]:
        raise TypeError(f"unknown option {unknown[0]!r}; a scheme's options are {', '.join(options)}")
    return dataclasses.replace(scheme, **{key: value for key, value in overrides.items() if value is not None})
