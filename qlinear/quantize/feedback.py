"""Rounds a weight in turn, and lets what is not yet rounded make up for each error.

A factor is upper triangular with a unit diagonal. Its row i says how an error at i moves everything after it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlinear.number_types import Number

BLOCK = 128  # columns between updates of all the rest
TILE = 32


def round_by_columns(weight: Tensor, scales: Tensor, zeros: Tensor, kind: Number, factor: Tensor) -> Tensor:
    """The weight, its scales and its zeros are [N, K], in the order of rounding. Returns the codes' values."""
    columns, scales, zeros = (one.T.clone(memory_format=torch.contiguous_format) for one in (weight, scales, zeros))
    for start in range(0, len(columns), BLOCK):
        stop = min(start + BLOCK, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column, scale, zero = columns[index], scales[index], zeros[index]
            codes = kind.nearest(torch.addcdiv(zero, column, scale))
            error = torch.addcmul(column, codes - zero, scale, value=-1, out=errors[index - start])
            columns[index + 1 : stop].addr_(factor[index, index + 1 : stop], error, alpha=-1)
            column.copy_(codes)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.T


def round_by_diagonals(
    weight: Tensor, scales: Tensor, zeros: Tensor, kind: Number, factor: Tensor, row_factor: Tensor
) -> Tensor:
    """The same, where later rows make up for an error too: E moves the weight by row_factor' E factor.

    An element then depends on all that lie above it and to its left, so an antidiagonal can be rounded at once. That
    holds for tiles as well. With the columns reversed, antidiagonals are diagonals, which are views.
    """
    n, k = weight.shape
    margins = (-k % TILE, 0, 0, -n % TILE)
    operands = torch.stack(
        [pad(one.flip(1), margins, value=fill) for one, fill in ((weight, 0), (scales, 1), (zeros, 0))]
    )
    left = pad(row_factor.T, (0, -n % TILE, 0, -n % TILE)).contiguous()
    right = pad(factor.flip(0, 1), (-k % TILE, 0, -k % TILE, 0))
    own_left, own_right = _tiles_on(left, 0), _tiles_on(right, 0)
    carried, codes = torch.zeros_like(operands[0]), torch.empty_like(operands[0])  # the first is E factor
    for offset, rows, columns in _diagonals(len(own_left), len(own_right)):
        tiles, tile_scales, tile_zeros = (_tiles_on(one, offset).contiguous() for one in operands)
        above = carried.unflatten(1, (-1, TILE))[:, columns].transpose(0, 1)
        tiles = torch.baddbmm(tiles, left.unflatten(0, (-1, TILE))[rows], above, alpha=-1)
        errors = _round_tiles(tiles, tile_scales, tile_zeros, kind, own_left[rows], own_right[columns])
        _tiles_on(codes, offset).copy_(tiles)
        carried.unflatten(0, (-1, TILE))[rows].baddbmm_(errors, right.unflatten(0, (-1, TILE))[columns])
    return codes.flip(1)[:n, :k]


def _round_tiles(tiles: Tensor, scales: Tensor, zeros: Tensor, kind: Number, left: Tensor, right: Tensor) -> Tensor:
    """Returns the errors, and leaves the codes in `tiles`."""
    errors, left, right = torch.empty_like(tiles), left.contiguous(), right.contiguous()
    for offset, rows, columns in _diagonals(TILE, TILE):
        wanted, scale, zero = (one.diagonal(offset, 1, 2) for one in (tiles, scales, zeros))
        steps = kind.nearest(torch.addcdiv(zero, wanted, scale)).sub_(zero)
        error = torch.addcmul(wanted, steps, scale, value=-1, out=errors.diagonal(offset, 1, 2))
        tiles.baddbmm_(left[:, :, rows] * error[:, None], right[:, columns], alpha=-1)  # which takes off its own too
    tiles.copy_(kind.nearest(torch.addcdiv(zeros, tiles, scales)))
    return errors


def _diagonals(height: int, width: int) -> list[tuple[int, slice, slice]]:
    """From the top right corner on: each one's offset, rows and columns."""
    return [
        (
            offset,
            slice(max(0, -offset), min(height, width - offset)),
            slice(max(0, offset), min(width, height + offset)),
        )
        for offset in range(width - 1, -height, -1)
    ]


def _tiles_on(matrix: Tensor, offset: int) -> Tensor:
    """A view of one diagonal of tiles, as [tiles, TILE, TILE]."""
    return matrix.view(len(matrix) // TILE, TILE, -1, TILE).diagonal(offset, 0, 2).permute(2, 0, 1)
