"""GPTQ: the weight to aim at, its scales, and the order and the factors by which it is rounded."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qlinear.number_types import Number
from qlinear.quantize.feedback import round_by_columns, round_by_diagonals
from qlinear.quantize.moments import Moments
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight

DAMPING = 0.02  # of the Hessian's mean diagonal
SPARSE_DAMPING = 0.1  # the same, per column and token: with few tokens, the Hessian deserves less trust
ROW_DAMPING = 0.3  # of each row's own Fisher information, which is a far rougher estimate
CATCH_UP = 0.5  # how far a weight moves to cancel the error that earlier layers have made


class Solver:
    """For all the layers that share one input."""

    def __init__(self, moments: Moments) -> None:
        self.moments, diagonal = moments, moments.hessian.diagonal()
        # The columns that matter most go first, while most others can still make up for them.
        self._order = diagonal.argsort(descending=True, stable=True)
        self._size = float(diagonal.mean()) or 1.0
        damping = max(DAMPING, SPARSE_DAMPING * len(diagonal) / moments.tokens)
        self._importance = diagonal / self._size + damping
        self._factor, self._lengths = _inverse_factor(moments.hessian, self._order, self._size, damping)

    def quantize(
        self,
        weight: Tensor,
        scheme: Scheme,
        like: torch.dtype,
        peak: float | None = None,
        drift: Tensor | None = None,
        fisher: Sequence[Tensor] = (),
    ) -> QuantizedWeight:
        """Groups are fixed beforehand, in the weight's own column order, so the result needs no g_idx.

        `drift` is the layer's among the moments. `fisher` has, for each run of rows, what errors in two of them cost.
        """
        order, target = self._order, weight.float()
        if drift is not None:
            shift = drift[:, order] @ self._factor.T * self._lengths.square() @ self._factor
            target = target.index_add(1, order, shift, alpha=CATCH_UP / self._size)
        grid = quantize_weight(target, scheme, self._importance, like, peak)
        zeros = target.new_zeros(()) if grid.zeros is None else grid.spread(grid.zeros)
        target, scales, zeros = (
            one.expand_as(target)[:, order] for one in (target, grid.spread(grid.full_scales), zeros)
        )
        if fisher:
            runs = (one.split([len(run) for run in fisher]) for one in (target, scales, zeros))
            codes = torch.cat([self._round_rows(scheme.weights, *run) for run in zip(fisher, *runs, strict=True)])
        else:
            codes = round_by_columns(target, scales, zeros, scheme.weights, self._factor)
        return replace(grid, values=scheme.weights.codes_of(codes[:, order.argsort()].contiguous()))

    def output_error(self, weight: Tensor, quantized: Tensor) -> float:
        """Relative L2 distance between the two weights' outputs, on the calibration tokens."""
        hessian, weight = self.moments.hessian, weight.float()
        error, whole = (float((part @ hessian * part).sum()) for part in (quantized - weight, weight))
        return float((max(error, 0) / whole) ** 0.5) if whole > 0 else 0.0

    def _round_rows(self, kind: Number, fisher: Tensor, target: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        # In units of each row's own step, so that a row of tiny weights is not asked to make up for others.
        steps = scales.abs().mean(1)
        steps = steps / steps.max()
        costs = fisher * steps * steps[:, None]
        diagonal = costs.diagonal()
        order, size = diagonal.argsort(descending=True, stable=True), float(diagonal.mean()) or 1.0
        diagonal *= 1 + ROW_DAMPING + len(fisher) / self.moments.tokens
        factor, _ = _inverse_factor(costs, order, size, DAMPING)
        units = steps[order, None].clamp(min=torch.finfo(torch.float32).eps)
        codes = round_by_diagonals(
            target[order] / units, scales[order] / units, zeros[order], kind, self._factor, factor
        )
        return codes[order.argsort()]


def _inverse_factor(hessian: Tensor, order: Tensor, size: float, damping: float) -> tuple[Tensor, Tensor]:
    """Upper triangular U with a unit diagonal, and d, so that U' d^2 U inverts hessian / size + damping, in order."""
    # With both axes reversed, the Cholesky factor is upper triangular, and so is its inverse.
    backwards = order.flip(0)
    while True:
        damped = hessian[backwards[:, None], backwards].div_(size)
        damped.diagonal().add_(damping)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            break
        damping *= 4  # float32 could not hold its condition. This ends, since the Hessian is finite.
    identity = damped.zero_().fill_diagonal_(1)
    factor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    lengths = factor.diagonal().clone()
    return factor.div_(lengths[:, None]).contiguous(), lengths
