"""How FP4 weights differ from int4 ones in the tiled layout. docs/layout.md draws it; csrc/common/fp4.cuh reads it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.kernels import tiling
from qlinear.kernels.tiling import CHUNK_ELEMENTS, STRIP
from qlinear.number_types import FP4_GROUPS, FP4_SCALES, Number
from qlinear.weight import QuantizedWeight

# Of the four codes in 16 bits: where the sign lies, and where the three other bits start.
_PLACES = ((15, 6), (12, 3), (14, 0), (13, 9))
_MOVES = [move for i, (sign, rest) in enumerate(_PLACES) for move in ((4 * i + 3, sign, 1), (4 * i, rest, 7))]
TOP_EXPONENT = 254  # as which a channel's largest e8m0 scale is stored
GROUPS_PER_RECORD = 2


def tile_codes(values: Tensor) -> Tensor:
    codes = tiling.tile_codes(values, bits=4)
    for part in codes.view(-1).view(torch.int16).split(CHUNK_ELEMENTS // 4):
        part.copy_(_moved(part, _MOVES))
    return codes


def untile_codes(codes: Tensor) -> Tensor:
    nibbles = _moved(codes.contiguous().view(torch.int16), [(to, source, mask) for source, to, mask in _MOVES])
    return tiling.untile_codes(nibbles.view(torch.uint8), bits=4, dtype=torch.uint8)


def _moved(halves: Tensor, moves: list[tuple[int, int, int]]) -> Tensor:
    result = torch.zeros_like(halves)
    for source, to, mask in moves:
        result |= (halves >> source & mask) << to
    return result


def tile_scales(weight: QuantizedWeight, kind: Number) -> tuple[Tensor, Tensor]:
    """The records, and the bytes of each channel's float32 factor: the global scale, or MXFP4's largest scale."""
    stored, factors = weight.scales.view(torch.uint8), weight.global_scale
    if factors is None:
        largest = stored.amax(1, keepdim=True)
        stored, factors = stored + (TOP_EXPONENT - largest), largest.view(weight.scales.dtype).float()
    pairs = _flat_copy(pad(stored, (0, -stored.shape[1] % GROUPS_PER_RECORD))).view(torch.int16).view(len(stored), -1)
    channels = _flat_copy(pad(factors[:, 0].expand(len(stored)), (0, -len(stored) % STRIP)))
    return tiling.tile_groups(pairs, GROUPS_PER_RECORD * FP4_GROUPS[kind]), channels.view(torch.uint8)


def untile_scales(groups: Tensor, channels: Tensor, kind: Number) -> tuple[Tensor, Tensor | None]:
    """The inverse, padding included: the scales and the global scale."""
    stored = tiling.untile_groups(groups, torch.int16).contiguous().view(torch.uint8)
    if kind is Number.NVFP4:
        return stored.view(FP4_SCALES[kind].dtype), channels.view(torch.float32)[:, None]
    largest = (channels.view(torch.int32)[:, None] >> 23).to(torch.uint8)
    return (stored - (TOP_EXPONENT - largest)).view(FP4_SCALES[kind].dtype), None


def _flat_copy(tensor: Tensor) -> Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format)


def exact_dtypes(e8m0: Tensor) -> tuple[torch.dtype, ...]:
    """In which the kernels lose none of these scales' weights, though they measure each by its channel's largest."""
    exponents = e8m0.view(torch.uint8).short() - 127
    largest = exponents.amax(1, keepdim=True)
    # fp16 keeps 24 binades of them, and no fp16 input lifts a scale under 2^-70 into an fp16 output.
    lost_in_fp16 = (largest - exponents > 24) & (exponents >= -70)
    # bf16 keeps as many as float32, but a huge scale pushes the products of the least towards that limit.
    lost_in_bf16 = (largest - exponents > 64) & (largest > 16)
    lost = torch.stack([lost_in_bf16.any(), lost_in_fp16.any()]).tolist()
    return tuple(dtype for dtype, loses in zip((torch.bfloat16, torch.float16), lost, strict=True) if not loses)
