"""GPTQ: rounds a weight column by column, and lets the remaining columns make up for each error."""

from dataclasses import replace

import torch
from torch import Tensor

from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight

DAMPING = 0.01  # of the Hessian's mean diagonal
SPARSE_DAMPING = 0.1  # the same, per column and token: with few tokens, the Hessian deserves less trust
CATCH_UP = 0.5  # how far a weight moves to cancel the error that earlier layers have put into its input
TOKEN_CAP = 3.0  # times the median norm
BLOCK = 128  # columns between updates of all the rest


class Moments:
    """Sums over the tokens that reach a layer. X is its input in the partly quantized model, and F in the float one."""

    def __init__(self, k: int, device: torch.device, caps_tokens: bool = False) -> None:
        """With `caps_tokens`, one that is far larger than most counts as if it were not. Such is a sequence's first
        token in some layers, where it would outweigh all the others together."""
        self.tokens, self._caps_tokens = 0, caps_tokens
        self.hessian = torch.zeros(k, k, device=device)  # X'X
        self.drift: Tensor | None = None  # (F - X)'X

    def add(self, x: Tensor, in_float_model: Tensor | None = None) -> None:
        weighted = x = x.reshape(-1, x.shape[-1]).float()
        if self._caps_tokens:
            norms = x.norm(dim=1, keepdim=True)
            cap = TOKEN_CAP * norms.where(norms > 0, torch.nan).nanmedian()
            weighted = x * (cap / norms).where(norms > cap, 1) ** 2
        self.tokens += len(x)
        self.hessian.addmm_(x.T, weighted)
        if in_float_model is not None:
            drift = (in_float_model.reshape(x.shape) - x).T @ weighted
            self.drift = drift if self.drift is None else self.drift.add_(drift)


class Solver:
    """For all the layers that share one input."""

    def __init__(self, moments: Moments) -> None:
        self._moments, diagonal = moments, moments.hessian.diagonal()
        # The columns that matter most go first, while most others can still make up for them.
        self._order = diagonal.argsort(descending=True, stable=True)
        size = float(diagonal.mean()) or 1.0
        damping = max(DAMPING, SPARSE_DAMPING * len(diagonal) / moments.tokens)
        self._importance = diagonal / size + damping
        self._factor = _inverse_factor(moments.hessian[self._order][:, self._order] / size, damping)
        self._size = size

    def quantize(self, weight: Tensor, scheme: Scheme, like: torch.dtype, peak: float | None = None) -> QuantizedWeight:
        """Groups are fixed beforehand, in the weight's own column order, so the result needs no g_idx."""
        order, factor, target = self._order, self._factor, weight.float()
        if self._moments.drift is not None:
            shift = (target @ self._moments.drift)[:, order] @ factor.T @ factor
            target = target.index_add(1, order, shift, alpha=CATCH_UP / self._size)
        grid = quantize_weight(target, scheme, self._importance, like, peak)
        scales = grid.spread(grid.full_scales).expand_as(target).T[order]
        zeros = None if grid.zeros is None else grid.spread(grid.zeros).expand_as(target).T[order]
        codes = _round_in_turn(target.T[order], scales, zeros, factor, scheme)
        return replace(grid, values=scheme.weights.codes_of(codes[order.argsort()].T.contiguous()))

    def output_error(self, weight: Tensor, quantized: Tensor) -> float:
        """Relative L2 distance between the two weights' outputs, on the calibration tokens."""
        hessian, weight = self._moments.hessian, weight.float()
        error, whole = (float((part @ hessian * part).sum()) for part in (quantized - weight, weight))
        return float((max(error, 0) / whole) ** 0.5) if whole > 0 else 0.0


def _inverse_factor(hessian: Tensor, damping: float) -> Tensor:
    """Upper triangular U, with U'U the inverse of the damped Hessian."""
    identity = torch.eye(len(hessian), device=hessian.device)
    while True:
        # With both axes reversed, the Cholesky factor is upper triangular, and so is its inverse.
        lower, failed = torch.linalg.cholesky_ex((hessian + damping * identity).flip(0, 1))
        if not failed:
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)  # type: ignore[no-any-return]
        damping *= 4  # float32 could not hold its condition. This ends, since the Hessian is finite.


def _round_in_turn(columns: Tensor, scales: Tensor, zeros: Tensor | None, factor: Tensor, scheme: Scheme) -> Tensor:
    """All are [K, N], in the order of rounding. Returns float codes, in the place of `columns`."""
    factor = factor / factor.diagonal()[:, None]
    for start in range(0, len(columns), BLOCK):
        stop = min(start + BLOCK, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column, zero = columns[index], 0 if zeros is None else zeros[index]
            codes = scheme.weights.nearest(column / scales[index] + zero)
            error = torch.addcmul(column, codes - zero, scales[index], value=-1, out=errors[index - start])
            columns[index + 1 : stop].addr_(factor[index, index + 1 : stop], error, alpha=-1)
            column.copy_(codes)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns
