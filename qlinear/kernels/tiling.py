"""The tiled layout of integer weights: blocks in the order of tensor-core fragments. docs/layout.md draws it."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import pad

STRIP = 16  # channels in a block
STEP = 128  # columns in a block
CHUNK_ELEMENTS = 1 << 23  # bounds the scratch of tiling, whatever the layer's size

# A [N, K] matrix is viewed as these axes, with channel = 16 strip + 2 g + pair and
# column = 128 step + 64 half + 16 slice + 8 far + 2 t + odd. A lane is 4 g + t.
_AXES = {"strip": -1, "g": 8, "pair": 2, "step": -1, "half": 2, "slice": 4, "far": 2, "t": 4, "odd": 2}
_STORED_ORDER = {
    4: ("step", "strip", "half", "g", "t", "slice", "odd", "far", "pair"),  # a pair shares a byte
    8: ("step", "strip", "half", "pair", "g", "t", "slice", "far", "odd"),
}
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -100, 124  # keeps the kernels' gains within float32


def tile_codes(values: Tensor, bits: int) -> Tensor:
    """[N, K] to uint8 [steps, strips, bytes of a block], with 2 ** (bits - 1) added to each signed code."""
    (n, k), block_bytes = values.shape, STRIP * STEP * bits // 8
    codes = values.new_empty(-(-k // STEP), -(-n // STRIP), block_bytes, dtype=torch.uint8)
    strips = max(1, CHUNK_ELEMENTS // (STRIP * k))
    for rows, tiled in zip(values.split(STRIP * strips), codes.split(strips, dim=1), strict=True):
        tiled.copy_(_tile_rows(rows, bits))
    return codes


def _tile_rows(values: Tensor, bits: int) -> Tensor:
    stored = _pad_to(values, STRIP, STEP).view(torch.uint8) + _bias(bits, values.dtype)
    strips, steps = stored.shape[0] // STRIP, stored.shape[1] // STEP
    stored = stored.reshape(*(_AXES | {"strip": strips, "step": steps}).values())
    stored = stored.permute([list(_AXES).index(axis) for axis in _STORED_ORDER[bits]])
    if bits == 4:
        stored = stored[..., 0] | stored[..., 1] << 4
    return stored.reshape(steps, strips, -1)


def untile_codes(codes: Tensor, bits: int, dtype: torch.dtype = torch.int8) -> Tensor:
    """The inverse of tile_codes, padding included."""
    steps, strips, _ = codes.shape
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1)
    sizes, order = _AXES | {"strip": strips, "step": steps}, _STORED_ORDER[bits]
    stored = codes.view([sizes[axis] for axis in order]).permute([order.index(axis) for axis in _AXES])
    return (stored.reshape(-1, steps * STEP) - _bias(bits, dtype)).view(dtype)


def _bias(bits: int, dtype: torch.dtype) -> int:
    return dtype.is_signed << bits - 1


def tile_groups(per_group: Tensor, group_size: int) -> Tensor:
    """Scales or zeros, [N, groups], to uint8 [spans, strips, groups per step, bytes of 16 of them]."""
    per_step = max(1, STEP // group_size)
    padded = _pad_to(per_group, STRIP, per_step)
    return padded.reshape(len(padded) // STRIP, STRIP, -1, per_step).permute(2, 0, 3, 1).contiguous().view(torch.uint8)


def untile_groups(tiled: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of tile_groups, padding included."""
    return tiled.contiguous().view(dtype).permute(1, 3, 0, 2).flatten(2).flatten(0, 1)


def channel_exponents(scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """int8 [strips * 16]: every weight of a channel is below 2 ** exponent."""
    farthest_code = 2 ** (bits - 1) + (0 if zeros is None else zeros.float().abs())
    peaks = (scales.float().abs() * farthest_code).amax(dim=1)
    if peaks.max() >= 2.0**_HIGHEST_EXPONENT:
        raise ValueError(f"scales and zeros allow weights of {peaks.max():.3g}; the limit is 2**{_HIGHEST_EXPONENT}")
    exponents = torch.frexp(peaks).exponent.clamp(min=_LOWEST_EXPONENT)
    return pad(exponents, (0, -len(peaks) % STRIP)).to(torch.int8)


def sort_columns(g_idx: Tensor, groups: int) -> tuple[Tensor, int]:
    """Gives each group a run of packed columns of one common length, and returns both."""
    counts = torch.bincount(g_idx, minlength=groups)
    group_size = max(32, next_power_of_two(int(counts.max())))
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


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows))
