"""Fits the heuristic's cost model to a GPU.

python -m evals.tune measure times.json    # on the GPU: every plausible kernel, on layers of real models
python -m evals.tune fit times.json        # anywhere: prints constants for qlinear/kernels/heuristic.py
python -m evals.tune check times.json      # how far the present constants are from the best kernels
"""

import argparse
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from qlinear import QuantLinear
from qlinear.bench.timing import cold_copies, microseconds, random_linear
from qlinear.kernels.catalog import Gpu, Kernel, Shape
from qlinear.kernels.heuristic import COSTS, contenders, estimate

Costs = dict[str, float]

# (N, K) from Llama, Qwen, Gemma, Phi, DeepSeek, SmolLM and tensor-parallel shards.
FITTED_LAYERS = ((1536, 576), (1024, 4096), (2048, 8192), (4096, 4096), (6144, 4096), (3584, 18944), (27648, 5120))
HELD_OUT_LAYERS = ((896, 4864), (3072, 3072), (18944, 3584), (5120, 13824))
SCHEMES = ("w4a16", "w8a16", "w4a8-fp8", "w4a8-int8", "fp8-block", "fp8-channel")  # between them, every constant
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 768, 3072)
WORTH_TIMING = 1.5  # times the best estimate
LARGEST_SPACED_BATCH = 128  # beyond it, the previous kernel hardly matters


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
    guesses = {kernel.name: estimate(kernel, gpu, shape, m) for kernel in contenders(gpu, shape, m)}
    times = {}
    for name in (name for name, guess in guesses.items() if guess < WORTH_TIMING * min(guesses.values())):
        for layer in layers:
            layer.force_kernel(name)
        times[name] = round(statistics.mean(microseconds(layers, x, spaced) for spaced in modes), 2)
    return times


@torch.no_grad()
def measure(path: Path, schemes: list[str]) -> None:
    rows = []
    for scheme, (n, k) in itertools.product(schemes, FITTED_LAYERS + HELD_OUT_LAYERS):
        layers = cold_copies(QuantLinear.from_float(random_linear(n, k), scheme), most=24)
        gpu, shape = layers[0]._target()
        rows += [
            {"scheme": scheme, "n": n, "k": k, "shape": shape, "m": m, "times": time_kernels(layers, m)}
            for m in BATCHES
        ]
        path.write_text(json.dumps({"gpu": gpu, "rows": rows}))


def read(path: Path) -> tuple[Gpu, list[Cell]]:
    def frozen(fields: list[object]) -> list[object]:
        return [tuple(field) if isinstance(field, list) else field for field in fields]

    data = json.loads(path.read_text())
    gpu, cells = Gpu._make(frozen(data["gpu"])), []
    for row in data["rows"]:
        shape = Shape._make(frozen(row["shape"]))
        kernels = contenders(gpu, shape, row["m"])
        times = {kernel: row["times"][kernel.name] for kernel in kernels if kernel.name in row["times"]}
        cells.append(Cell(shape, row["m"], times, (row["n"], row["k"]) in HELD_OUT_LAYERS))
    return gpu, cells


def fit(gpu: Gpu, cells: list[Cell]) -> Costs:
    """Least squares on log times. What matters is the ranking near the top of each cell, so slow kernels
    count for little, and so does an error that a whole cell shares."""
    from scipy.optimize import least_squares

    def cell_residuals(cell: Cell, costs: Costs) -> list[float]:
        best = min(cell.times.values())
        near = {kernel: time for kernel, time in cell.times.items() if time < 1.5 * best}
        weights = [(best / time) ** 3 for time in near.values()]
        errors = [math.log(estimate(kernel, gpu, cell.shape, cell.m, costs) / time) for kernel, time in near.items()]
        shared = sum(w * error for w, error in zip(weights, errors, strict=True)) / sum(weights)
        norm = math.hypot(*weights)
        return [0.2 * shared, *(w / norm * (error - shared) for w, error in zip(weights, errors, strict=True))]

    def residuals(logs: list[float]) -> list[float]:
        costs = dict(zip(COSTS, map(math.exp, logs), strict=True))
        return [residual for cell in cells if not cell.held_out for residual in cell_residuals(cell, costs)]

    logs = least_squares(residuals, [math.log(value) for value in COSTS.values()], bounds=(-9, 2.5), ftol=1e-4).x
    return {name: float(f"{math.exp(value):.3g}") for name, value in zip(COSTS, logs, strict=True)}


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
    print(costs)
    check(gpu, cells, costs)


if __name__ == "__main__":
    main()
