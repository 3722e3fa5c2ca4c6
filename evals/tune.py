"""Fits the heuristic's cost model to a GPU.

python -m evals.tune measure times.json    # on the GPU: every plausible kernel, on layers of real models
python -m evals.tune fit times.json        # anywhere: prints constants for qlinear/kernels/heuristic.py
python -m evals.tune check times.json      # how far the present constants are from the best kernels
"""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qlinear import QuantLinear
from qlinear.bench.timing import cold_copies, microseconds, random_linear
from qlinear.kernels.catalog import Gpu, shape_of
from qlinear.kernels.families import FAMILIES, Kernel, Shape
from qlinear.kernels.heuristic import COSTS, FAMILY_COSTS, TERMS, contenders, estimate
from qlinear.kernels.layout import Layout

Costs = dict[str, float]

# (N, K) from Llama, Qwen, Gemma, Phi, DeepSeek, SmolLM and tensor-parallel shards.
FITTED_LAYERS = (
    *((1536, 576), (1024, 4096), (2048, 8192), (4096, 4096), (6144, 4096)),
    *((9728, 2560), (16384, 3072), (3584, 18944), (27648, 5120)),
)
HELD_OUT_LAYERS = ((2560, 4096), (8192, 2048), (32768, 512), (7168, 5120), (3584, 14336))
SCHEMES = ("w4a16", "w8a16", "w4a8-fp8", "w4a8-int8", "fp8-block", "fp8-channel")  # between them, every constant
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 768, 3072)
HELD_OUT_BATCHES = (1, 3, 7, 13, 17, 41, 100, 200, 333, 1111, 4095)
WORTH_TIMING, MOST_PER_FAMILY = 1.5, 12  # times the best estimate
SHARPNESS = 40  # of the soft choice: an estimate that is 2.5% higher is e times less likely
LARGEST_SPACED_BATCH = 128  # beyond it, the previous kernel hardly matters
MOST_FLOPS = 3e11  # in a call; longer ones throttle the clock, and so penalize whichever kernel is timed later


class Cell(NamedTuple):
    shape: Shape
    m: int
    times: dict[Kernel, float]
    held_out: bool


def time_kernels(layers: list[QuantLinear], m: int) -> dict[str, float]:
    gpu, shape = layers[0]._target()
    n, k = layers[0].out_features, layers[0].in_features
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    layers = layers[: max(2, int(1e11 / (m * n * k)))]  # slow calls do not care about L2
    modes = (False, True) if m <= LARGEST_SPACED_BATCH else (False,)
    guesses = {kernel: estimate(kernel, gpu, shape, m) for kernel in contenders(gpu, shape, m)}
    limit = WORTH_TIMING * min(guesses.values())
    ranked = sorted((kernel for kernel in guesses if guesses[kernel] < limit), key=guesses.__getitem__)
    families = [[kernel.name for kernel in ranked if kernel.instance.family == family] for family in FAMILIES]
    times = {}
    for name in (name for names in families for name in names[:MOST_PER_FAMILY]):
        for layer in layers:
            layer.force_kernel(name)
        times[name] = round(statistics.geometric_mean(microseconds(layers, x, spaced) for spaced in modes), 2)
    return times


@torch.no_grad()
def measure(path: Path, schemes: list[str]) -> None:
    rows = []
    for scheme, (n, k) in itertools.product(schemes, FITTED_LAYERS + HELD_OUT_LAYERS):
        layers = cold_copies(QuantLinear.from_float(random_linear(n, k), scheme), most=24)
        gpu, layout = layers[0]._target()[0], layers[0].packed.layout
        rows += [
            {"scheme": scheme, "n": n, "k": k, "layout": layout, "m": m, "times": time_kernels(layers, m)}
            for m in (HELD_OUT_BATCHES if (n, k) in HELD_OUT_LAYERS else BATCHES)
            if 2 * m * n * k < MOST_FLOPS
        ]
        path.write_text(json.dumps({"gpu": gpu, "rows": rows}))


def read(path: Path) -> tuple[Gpu, list[Cell]]:
    data = json.loads(path.read_text())
    gpu, cells = Gpu._make([*data["gpu"][:-1], tuple(data["gpu"][-1])]), []
    for row in data["rows"]:
        shape = shape_of(Layout(*row["layout"]), row["k"], gpu)
        kernels = contenders(gpu, shape, row["m"])
        times = {kernel: row["times"][kernel.name] for kernel in kernels if kernel.name in row["times"]}
        cells.append(Cell(shape, row["m"], times, (row["n"], row["k"]) in HELD_OUT_LAYERS))
    return gpu, cells


def fit(gpu: Gpu, cells: list[Cell]) -> Costs:
    """Minimizes what a choice by the estimates loses, with the choice softened so that it has a gradient. The errors
    of the log times count a little too, which keeps the constants physical where they decide no choice."""
    from scipy.optimize import least_squares

    def cell_residuals(cell: Cell, costs: Any) -> Any:
        times = np.log(list(cell.times.values()))[:, None]
        guesses = np.log([estimate(kernel, gpu, cell.shape, cell.m, costs) for kernel in cell.times])
        losses, chances = times - times.min(), np.exp(-SHARPNESS * (guesses - guesses.min(0)))
        regret = (chances * losses).sum(0) / chances.sum(0)
        weights, errors = np.exp(-3 * losses), guesses - times  # slow kernels count for little
        shared = (weights * errors).sum(0) / weights.sum()  # and so does an error that the whole cell has
        return np.vstack([np.sqrt(regret + 0.01), 0.5 * shared, weights / np.linalg.norm(weights) * (errors - shared)])

    def residuals(logs: Any) -> Any:
        """A column for each column of `logs`, so that one pass over the cells gives a whole Jacobian."""
        costs = dict(zip(COSTS, np.exp(logs), strict=True))
        return np.vstack([cell_residuals(cell, costs) for cell in cells if not cell.held_out])

    def jacobian(logs: Any, nudge: float = 1e-6) -> Any:
        columns = residuals(logs[:, None] + nudge * np.eye(len(logs), len(logs) + 1))
        return (columns[:, :-1] - columns[:, -1:]) / nudge

    start = np.log(list(COSTS.values()))
    logs = least_squares(lambda logs: residuals(logs[:, None])[:, 0], start, jacobian, bounds=(-9, 2.5), ftol=1e-4).x
    return {name: float(f"{value:.3g}") for name, value in zip(COSTS, np.exp(logs), strict=True)}


def check(gpu: Gpu, cells: list[Cell], costs: Costs) -> None:
    def slowdown(cell: Cell) -> float:
        chosen = min(cell.times, key=lambda kernel: estimate(kernel, gpu, cell.shape, cell.m, costs))
        return cell.times[chosen] / min(cell.times.values())

    for label, held_out in (("fitted", False), ("held-out", True)):
        ratios = [slowdown(cell) for cell in cells if cell.held_out == held_out]
        mean, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
        print(f"{label} layers: the choice is {mean:.1%} slower than the best kernel on average, {worst:.0%} at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit", "check"))
    parser.add_argument("times", type=Path)
    parser.add_argument("--schemes", nargs="+", default=SCHEMES, help="to measure")
    args = parser.parse_args()
    if args.action == "measure":
        measure(args.times, args.schemes)
    gpu, cells = read(args.times)
    costs = fit(gpu, cells) if args.action == "fit" else COSTS
    of_families = {prefix: tuple(costs[f"{prefix}_{term}"] for term in TERMS) for prefix in FAMILY_COSTS}
    print(of_families, {name: cost for name, cost in costs.items() if name.rpartition("_")[0] not in of_families})
    check(gpu, cells, costs)


if __name__ == "__main__":
    main()
