"""Quantizes a weight without calibration: round to nearest, with each group's best of a few scales."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.scheme import PER_CHANNEL, Scheme
from qlinear.weight import QuantizedWeight

CHUNK_ELEMENTS = 1 << 24  # bounds the float32 scratch, whatever the layer's size
PEAK_SHARES = (7 / 8, 15 / 16, 1.0, 17 / 16, 9 / 8)  # where the largest weight lands, relative to the lowest code
RANGE_SHARES = (1.0, 0.95, 0.9, 0.85)  # how much of a group's range the codes cover


def quantize_weight(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """`weight` is [N, K] and finite. Scales are fp16 for an fp16 weight, and bf16 for any other."""
    k = weight.shape[1]
    group_size = k if scheme.group_size == PER_CHANNEL else scheme.group_size
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    width = min(group_size, k)
    chunks = [
        _quantize_groups(pad(rows.float(), (0, -k % width)).unflatten(1, (-1, width)), scheme, scale_dtype)
        for rows in weight.split(max(1, CHUNK_ELEMENTS // k))
    ]
    values, scales, zeros = (torch.cat(parts).flatten(1) for parts in zip(*chunks, strict=True))
    return QuantizedWeight(values[:, :k], scales, None if scheme.symmetric else zeros, None, group_size)


def _quantize_groups(groups: Tensor, scheme: Scheme, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`groups` is float32 [rows, groups, columns]. Returns codes, scales and zeros."""
    low, high = scheme.code_range
    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # Errors are compared relative to the group's size, since their squares could leave float32's range.
    size = torch.maximum(most, -least).clamp(min=torch.finfo(torch.float32).tiny)

    def codes(scales: Tensor, zeros: Tensor) -> Tensor:
        return (groups / scales).round_().add_(zeros).clamp_(low, high)

    errors, candidates = [], []
    for ideal in _candidate_scales(least, most, scheme):
        scales = _storable(ideal, scale_dtype)
        zeros = torch.zeros_like(scales) if scheme.symmetric else (low - least / scales).round().clamp(low, high)
        errors.append(codes(scales, zeros).sub_(zeros).mul_(scales).sub_(groups).div_(size).norm(dim=-1, keepdim=True))
        candidates.append(torch.stack([scales, zeros]))
    best = torch.cat(errors, dim=-1).argmin(dim=-1, keepdim=True)
    scales, zeros = torch.cat(candidates, dim=-1).take_along_dim(best[None], dim=-1)
    return codes(scales, zeros).to(torch.int8), scales.to(scale_dtype), zeros.to(torch.int8)


def _candidate_scales(least: Tensor, most: Tensor, scheme: Scheme) -> Iterator[Tensor]:
    low, high = scheme.code_range
    if scheme.symmetric:
        # The scale takes the sign that puts the largest weight on the negative side, which has one code more.
        peak = torch.where(most > -least, most, least)
        return (peak / (low * share) for share in PEAK_SHARES)
    return ((most - least) * (share / (high - low)) for share in RANGE_SHARES)


def _storable(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds scales before the codes are chosen, so that storing them loses nothing, and keeps them off zero."""
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    return scales.abs().clamp(min=smallest).copysign(scales).to(dtype).float()
