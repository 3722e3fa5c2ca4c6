"""The number types of codes, scales, zero points and activations. Whatever depends on a type asks its row."""

from enum import Enum
from typing import Any

import torch
from torch import Tensor

E2M1_IN_E4M3 = 64  # an FP4 code is worth this much more than the e4m3 number with the same sign, exponent and mantissa


class Number(str, Enum):
    """A row equals its name, as presets spell it. Packed files hold `stored`, so new rows take new numbers."""

    # fmt: off
    #          name        stored bits  in a tensor         codes        as weights: input types, activation scopes
    INT8     = "int8",     1,     8,    torch.int8,          (-128, 127), ("int8",),        ("token",)
    FLOAT16  = "float16",  2,     16,   torch.float16
    BFLOAT16 = "bfloat16", 3,     16,   torch.bfloat16
    FLOAT32  = "float32",  4,     32,   torch.float32
    E4M3     = "e4m3",     5,     8,    torch.float8_e4m3fn, (-448, 448), ("e4m3",),        ("token", "group", "tensor")
    INT4     = "int4",     6,     4,    torch.int8,          (-8, 7),     ("int8", "e4m3"), ("token",)
    E8M0     = "e8m0",     7,     8,    torch.float8_e8m0fnu
    MXFP4    = "mxfp4",    8,     4,    torch.uint8,         (-6, 6),     (),               ("token",)
    NVFP4    = "nvfp4",    9,     4,    torch.uint8,         (-6, 6),     (),               ("token",)
    # fmt: on

    def __new__(cls, name: str, *_: object) -> "Number":
        row = str.__new__(cls, name)
        row._value_ = name
        return row

    def __init__(self, _: str, stored: int = 0, bits: int = 0, dtype: Any = None, *as_codes: Any) -> None:
        self.stored, self.bits = stored, bits
        self.is_integer, self.is_fp4 = dtype is torch.int8, dtype is torch.uint8
        self.dtype: torch.dtype = dtype
        (self.low, self.high), self.inputs, self.scopes = as_codes or ((0, 0), (), ())

    __str__, __repr__ = str.__str__, str.__repr__

    def is_blockwise(self, inputs: "Number | None") -> bool:
        """Whether such weights go to the tensor cores as they are. Their scales may span rows, as in FP8 and W8A8,
        and they have no zero points and no act-order."""
        return self is Number.E4M3 or self is inputs

    def takes_float_zeros(self, inputs: "Number | None") -> bool:
        return self is Number.INT4 and inputs is None

    def nearest(self, steps: Tensor) -> Tensor:
        """The values of the codes nearest to `steps`, which is overwritten."""
        steps.clamp_(self.low, self.high)
        if self.is_fp4:
            spacing = steps.abs().div_(2).floor_().clamp_(0.5, 2)
            return steps.div_(spacing).round_().mul_(spacing)
        return steps.round_() if self.is_integer else steps.to(self.dtype).to(steps.dtype)

    def codes_of(self, values: Tensor) -> Tensor:
        """For values that `nearest` gave."""
        if not self.is_fp4:
            return values.to(self.dtype)
        e4m3 = (values / E2M1_IN_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
        return e4m3 >> 4 & 8 | e4m3 >> 2 & 7

    def holds(self, integers: Tensor) -> bool:
        return bool(self.low <= int(integers.min()) and int(integers.max()) <= self.high)


STORED = {row.stored: row for row in Number}  # 0 stands for none
FLOAT_TYPES = {row.dtype: row for row in Number if row.bits > 8}  # of scales, and of float zero points
WEIGHT_TYPES = tuple(row for row in Number if row.scopes)
FP4_GROUPS = {Number.MXFP4: 32, Number.NVFP4: 16}  # columns that share a scale
FP4_SCALES = {Number.MXFP4: Number.E8M0, Number.NVFP4: Number.E4M3}


def decode(codes: Tensor) -> Tensor:
    """The float32 values of any type's codes."""
    if codes.dtype != torch.uint8:
        return codes.float()
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float().mul_(E2M1_IN_E4M3)
