"""Quantizes a weight without calibration: round to nearest, with each group's best of a few scales."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.quantize.fp4_rounding import quantize_to_fp4
from qlinear.scheme import ALL, Scheme
from qlinear.weight import QuantizedWeight

CHUNK_ELEMENTS = 1 << 24  # bounds the float32 scratch, whatever the layer's size
PEAK_OFFSETS = (1.0, 0.5, 0.0, -0.5, -1.0)  # where the largest weight lands, in steps from the lowest code
CLIPPED_STEPS = (0.0, 0.75, 1.5, 2.25)  # how much of a group's range lies beyond the codes


def quantize_weight(
    weight: Tensor,
    scheme: Scheme,
    importance: Tensor | None = None,
    like: torch.dtype | None = None,
    peak: float | None = None,
) -> QuantizedWeight:
    """`weight` is [N, K] and finite, and `importance` weighs each column's squared error.

    Integer codes get fp16 scales from an fp16 weight (or one that was, as `like` says), and bf16 ones otherwise.
    `peak` is the largest magnitude among all the weights that share this one's global scale.
    """
    if scheme.weights.is_fp4:
        return quantize_to_fp4(weight, scheme.weights, importance, peak)
    k = weight.shape[1]
    group_size = k if scheme.group_size == ALL else scheme.group_size
    if scheme.is_blockwise:
        return _quantize_blocks(weight, scheme, group_size)
    scale_dtype = torch.float16 if (like or weight.dtype) == torch.float16 else torch.bfloat16
    width = min(group_size, k)
    emphasis = None if importance is None else pad(importance.sqrt(), (0, -k % width)).view(-1, width)
    chunks = [
        _quantize_groups(pad(rows.float(), (0, -k % width)).unflatten(1, (-1, width)), scheme, scale_dtype, emphasis)
        for rows in weight.split(max(1, CHUNK_ELEMENTS // k))
    ]
    values, scales, zeros = (torch.cat(parts).flatten(1) for parts in zip(*chunks, strict=True))
    return QuantizedWeight(values[:, :k], scales, None if scheme.symmetric else zeros, None, group_size)


def _quantize_blocks(weight: Tensor, scheme: Scheme, group_size: int) -> QuantizedWeight:
    """With 8 bits on both sides, a search gains next to nothing: each block's largest weight gets the largest code."""
    (n, k), high = weight.shape, scheme.weights.high
    block_rows, width = n if scheme.block_rows == ALL else scheme.block_rows, min(group_size, k)
    chunk_rows = max(1, CHUNK_ELEMENTS // k)
    peaks = torch.cat(
        [pad(rows.abs(), (0, -k % width)).unflatten(1, (-1, width)).amax(2) for rows in weight.split(chunk_rows)]
    )
    peaks = pad(peaks, (0, 0, 0, -n % block_rows)).unflatten(0, (-1, block_rows)).amax(1)
    scales = _storable(peaks.float() / high, torch.float32)

    def codes(rows: Tensor, row_scales: Tensor) -> Tensor:
        scaled = (rows.float() / row_scales.repeat_interleave(width, dim=1)[:, :k]).clamp_(-high, high)
        return scheme.weights.nearest(scaled).to(scheme.weights.dtype)

    per_row = scales.repeat_interleave(block_rows, dim=0)[:n]
    values = torch.cat(list(map(codes, weight.split(chunk_rows), per_row.split(chunk_rows))))
    return QuantizedWeight(values, scales, None, None, group_size, block_rows)


def _quantize_groups(
    groups: Tensor, scheme: Scheme, scale_dtype: torch.dtype, emphasis: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`groups` is float32 [rows, groups, columns]. Returns codes, scales and zeros."""
    low, high = scheme.weights.low, scheme.weights.high
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # Errors are compared relative to the group's size, since their squares could leave float32's range.
    size = torch.maximum(most, -least).clamp(min=torch.finfo(torch.float32).tiny)

    def codes(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(low, high)

    errors, candidates = [], []
    for ideal in _candidate_scales(least, most, scheme):
        scales = _storable(ideal, scale_dtype)
        zeros = torch.zeros_like(scales) if scheme.symmetric else (low - least / scales).round().clamp(low, high)
        error = codes(scales, zeros).sub_(zeros).mul_(scales).sub_(groups).div_(size)
        errors.append((error if emphasis is None else error.mul_(emphasis)).norm(dim=-1, keepdim=True))
        candidates.append(torch.stack([scales, zeros]))
    best = torch.cat(errors, dim=-1).argmin(dim=-1, keepdim=True)
    scales, zeros = torch.cat(candidates, dim=-1).take_along_dim(best[None], dim=-1)
    return codes(scales, zeros).to(torch.int8), scales.to(scale_dtype), zeros.to(torch.int8)


def _candidate_scales(least: Tensor, most: Tensor, scheme: Scheme) -> Iterator[Tensor]:
    low, high = scheme.weights.low, scheme.weights.high
    if scheme.symmetric:
        # The scale takes the sign that puts the largest weight on the negative side, which has one code more.
        peak = torch.where(most > -least, most, least)
        return (peak / (low + offset) for offset in PEAK_OFFSETS)
    return ((most - least) / (high - low + clipped) for clipped in CLIPPED_STEPS)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds scales before the codes are chosen, so that storing them loses nothing, and keeps them off zero."""
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    return scales.abs().clamp(min=smallest).copysign(scales).to(dtype).float()
