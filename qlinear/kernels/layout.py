"""The packed layout that every kernel reads, and the exact way back. docs/layout.md draws it."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.weight import QuantizedWeight

VERSION = 1
STRIP = 16  # channels in a block
STEP = 128  # columns in a block
CODE_BIAS = 8

# A [N, K] matrix is viewed as these axes, with channel = 16 strip + 2 g + nibble and
# column = 128 step + 64 half + 16 word + 8 far + 2 t + odd. A lane is 4 g + t.
_AXES = {"strip": -1, "g": 8, "step": -1, "half": 2, "word": 4, "far": 2, "t": 4, "odd": 2}
_STORED_ORDER = ("step", "strip", "half", "g", "t", "word", "odd", "far")
_DTYPE_IDS = (None, torch.int8, torch.float16, torch.bfloat16, torch.float32)
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -100, 124  # keeps the kernels' gains within float32


class Layout(NamedTuple):
    """What it takes to read a packed weight's tensors."""

    n: int
    k: int
    group_size: int  # a power of two, in packed columns
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None


class PackedWeight(NamedTuple):
    codes: Tensor  # uint8 [steps, strips, 1024]
    groups: Tensor  # uint8 [spans, strips, groups per step, bytes of 16 scales and 16 zeros]
    exponents: Tensor  # int8 [strips * 16]: a channel's weights are below 2 ** exponent
    columns: Tensor | None  # act-order, int32: the input column behind each packed one, or -1 for padding
    layout: Layout

    def header(self) -> list[int]:
        """The layout as numbers, so that saved tensors cannot be read as another kind's."""
        n, k, group_size, scale_dtype, zero_dtype = self.layout
        columns = 0 if self.columns is None else len(self.columns)
        return [VERSION, n, k, group_size, _DTYPE_IDS.index(scale_dtype), _DTYPE_IDS.index(zero_dtype), columns]


def describe_header(header: list[int]) -> str:
    if len(header) != 7 or header[0] != VERSION or not all(0 <= kind < len(_DTYPE_IDS) for kind in header[4:6]):
        return f"an unknown layout {header} (this qlinear reads version {VERSION}; a newer one may read it)"
    _, n, k, group_size, scale_id, zero_id, columns = header
    grouping = "one group" if group_size >= max(k, columns) else f"groups of {group_size}"
    order = f", act-order over {columns} columns" if columns else ""
    return f"[{n}, {k}] in {grouping}, scales {_DTYPE_IDS[scale_id]}, zeros {_DTYPE_IDS[zero_id]}{order}"


def pack(weight: QuantizedWeight) -> PackedWeight:
    values, columns = weight.values, None
    n, k = values.shape
    groups = weight.scales.shape[1]
    if groups == 1:
        group_size = max(STEP, _next_power_of_two(k))
    elif weight.g_idx is None:
        group_size = weight.group_size
    else:
        columns, group_size = _sort_columns(weight.g_idx, groups)
        values = pad(values, (0, 1))[:, columns]  # -1 picks the added column of zeros
    layout = Layout(n, k, group_size, weight.scales.dtype, None if weight.zeros is None else weight.zeros.dtype)
    return PackedWeight(_pack_codes(values), _pack_groups(weight, group_size), _exponents(weight), columns, layout)


def unpack(packed: PackedWeight) -> QuantizedWeight:
    n, k, group_size, scale_dtype, zero_dtype = packed.layout
    values, g_idx = _unpack_codes(packed.codes)[:n], None
    if packed.columns is None:
        values, groups = values[:, :k], -(-k // group_size)
    else:
        positions = packed.columns.argsort()[-k:]  # the padding sorts first
        values, g_idx, groups = values[:, positions], positions // group_size, len(packed.columns) // group_size

    def per_group(data: Tensor, dtype: torch.dtype) -> Tensor:
        return data.contiguous().view(dtype).permute(1, 3, 0, 2).flatten(2).flatten(0, 1)[:n, :groups]

    split = STRIP * scale_dtype.itemsize
    zeros = None if zero_dtype is None else per_group(packed.groups[..., split:], zero_dtype)
    return QuantizedWeight(values, per_group(packed.groups[..., :split], scale_dtype), zeros, g_idx, group_size)


def _next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))


def _pack_codes(values: Tensor) -> Tensor:
    nibbles = (_pad_to(values, STRIP, STEP) + CODE_BIAS).view(torch.uint8)
    strips, steps = nibbles.shape[0] // STRIP, nibbles.shape[1] // STEP
    pairs = (nibbles[0::2] | nibbles[1::2] << 4).reshape(*(_AXES | {"strip": strips, "step": steps}).values())
    return pairs.permute([list(_AXES).index(axis) for axis in _STORED_ORDER]).reshape(steps, strips, -1).contiguous()


def _unpack_codes(codes: Tensor) -> Tensor:
    steps, strips, _ = codes.shape
    sizes = _AXES | {"strip": strips, "step": steps}
    stored = codes.view([sizes[axis] for axis in _STORED_ORDER])
    pairs = stored.permute([_STORED_ORDER.index(axis) for axis in _AXES]).reshape(-1, steps * STEP)
    return torch.stack([pairs & 15, pairs >> 4], dim=1).flatten(0, 1).to(torch.int8) - CODE_BIAS


def _pack_groups(weight: QuantizedWeight, group_size: int) -> Tensor:
    per_step = max(1, STEP // group_size)

    def as_bytes(per_group: Tensor) -> Tensor:
        padded = _pad_to(per_group, STRIP, per_step)
        tiled = padded.reshape(len(padded) // STRIP, STRIP, -1, per_step).permute(2, 0, 3, 1)
        return tiled.contiguous().view(torch.uint8)

    return torch.cat([as_bytes(part) for part in (weight.scales, weight.zeros) if part is not None], dim=-1)


def _exponents(weight: QuantizedWeight) -> Tensor:
    farthest_code = CODE_BIAS if weight.zeros is None else CODE_BIAS + weight.zeros.float().abs()
    peaks = (weight.scales.float().abs() * farthest_code).amax(dim=1)
    if peaks.max() >= 2.0**_HIGHEST_EXPONENT:
        raise ValueError(f"scales and zeros allow weights of {peaks.max():.3g}; the limit is 2**{_HIGHEST_EXPONENT}")
    exponents = torch.frexp(peaks).exponent.clamp(min=_LOWEST_EXPONENT)
    return pad(exponents, (0, -len(peaks) % STRIP)).to(torch.int8)


def _sort_columns(g_idx: Tensor, groups: int) -> tuple[Tensor, int]:
    """Gives each group a run of packed columns of one common length, and returns both."""
    counts = torch.bincount(g_idx, minlength=groups)
    group_size = max(32, _next_power_of_two(int(counts.max())))
    if groups * group_size > len(g_idx) + max(STEP, group_size):
        warnings.warn(
            "qlinear: g_idx makes uneven groups, which are padded to one size at a cost in memory and time. "
            "Groups that all hold the same number of columns avoid that.",
            stacklevel=2,
        )
    sorted_groups, order = g_idx.sort(stable=True)
    rank_in_group = torch.arange(len(g_idx), device=g_idx.device) - (counts.cumsum(0) - counts)[sorted_groups]
    columns = torch.full((groups * group_size,), -1, dtype=torch.int32, device=g_idx.device)
    columns[sorted_groups * group_size + rank_in_group] = order.int()
    return columns, group_size
