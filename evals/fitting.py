"""Fits the constants of a cost model to the times of kernels, and says how well it then chooses."""

import argparse
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qlinear.kernels.catalog import Gpu
from qlinear.kernels.cost_terms import TERMS

Costs = dict[str, float]

SHARPNESS = 40  # of the soft choice: an estimate that is 2.5% higher is e times less likely
INERTIA = 0.1  # against moving a constant, so that one which the times leave open stays where it was


class Cell(NamedTuple):
    times: dict[Any, float]  # by kernel
    estimate: Callable[[Any, Any], Any]  # from a kernel and the costs
    held_out: bool


def stored_gpu(fields: list[Any]) -> Gpu:
    return Gpu._make(tuple(field) if isinstance(field, list) else field for field in fields)


def fit(cells: list[Cell], first: Costs) -> Costs:
    """Minimizes what a choice by the estimates loses, with the choice softened so that it has a gradient. The errors
    of the log times count a little too, which keeps the constants physical where they decide no choice."""
    from scipy.optimize import least_squares

    def cell_residuals(cell: Cell, costs: Any) -> Any:
        times = np.log(list(cell.times.values()))[:, None]
        guesses = np.log([cell.estimate(kernel, costs) for kernel in cell.times])
        losses, chances = times - times.min(), np.exp(-SHARPNESS * (guesses - guesses.min(0)))
        regret = (chances * losses).sum(0) / chances.sum(0)
        weights, errors = np.exp(-3 * losses), guesses - times  # slow kernels count for little
        shared = (weights * errors).sum(0) / weights.sum()  # and so does an error that the whole cell has
        return np.vstack([np.sqrt(regret + 0.01), 0.5 * shared, weights / np.linalg.norm(weights) * (errors - shared)])

    def residuals(logs: Any) -> Any:
        """A column for each column of `logs`, so that one pass over the cells gives a whole Jacobian."""
        costs = dict(zip(first, np.exp(logs), strict=True))
        drift = INERTIA * (logs - start[:, None])
        return np.vstack([drift, *(cell_residuals(cell, costs) for cell in cells if not cell.held_out)])

    def jacobian(logs: Any, nudge: float = 1e-6) -> Any:
        columns = residuals(logs[:, None] + nudge * np.eye(len(logs), len(logs) + 1))
        return (columns[:, :-1] - columns[:, -1:]) / nudge

    start = np.log(list(first.values())).clip(-8.9, 2.4)
    logs = least_squares(lambda logs: residuals(logs[:, None])[:, 0], start, jacobian, bounds=(-9, 2.5), ftol=1e-4).x
    return {name: float(f"{value:.3g}") for name, value in zip(first, np.exp(logs), strict=True)}


def check(cells: list[Cell], costs: Mapping[str, float]) -> None:
    def slowdown(cell: Cell) -> float:
        chosen = min(cell.times, key=lambda kernel: cell.estimate(kernel, costs))
        return cell.times[chosen] / min(cell.times.values())

    for label, held_out in (("fitted", False), ("held-out", True)):
        ratios = [slowdown(cell) for cell in cells if cell.held_out == held_out]
        mean, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
        print(f"{label} layers: the choice is {mean:.1%} slower than the best kernel on average, {worst:.0%} at worst")


def main(
    description: str,
    schemes: Sequence[str],
    measure: Callable[[Path, list[str]], None],
    read: Callable[[Path], tuple[list[Cell], Costs]],
) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit", "check"))
    parser.add_argument("times", type=Path)
    parser.add_argument("--schemes", nargs="+", default=schemes, help="to measure")
    args = parser.parse_args()
    if args.action == "measure":
        measure(args.times, args.schemes)
    cells, costs = read(args.times)
    costs = fit(cells, costs) if args.action == "fit" else costs
    prefixes = [name.removesuffix("_octet") for name in costs if name.endswith("_octet")]
    of_families = {prefix: tuple(costs[f"{prefix}_{term}"] for term in TERMS) for prefix in prefixes}
    print(of_families, {name: cost for name, cost in costs.items() if name.rpartition("_")[0] not in of_families})
    check(cells, costs)
