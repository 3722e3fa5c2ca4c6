"""Fits the heuristic's cost model to a GPU.

python -m evals.tune measure times.json    # on the GPU: every plausible kernel, on layers of real models
python -m evals.tune fit times.json        # anywhere: prints constants for qlinear/kernels/heuristic.py
python -m evals.tune check times.json      # how far the present constants are from the best kernels
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from evals.timing import cold_copies, microseconds, random_layer
from qlinear.kernels.catalog import Gpu, Kernel, Shape
from qlinear.kernels.heuristic import COSTS, Costs, contenders, estimate

# (N, K) from Llama, Qwen, Gemma, Phi, DeepSeek, SmolLM and tensor-parallel shards.
FITTED_LAYERS = (
    *((576, 1536), (1536, 576), (512, 3584), (2048, 2048), (2048, 8192), (1024, 4096), (4096, 4096), (6144, 4096)),
    *((14336, 4096), (4096, 11008), (3584, 18944), (5120, 5120), (10240, 8192), (27648, 5120), (8192, 3584)),
)
HELD_OUT_LAYERS = ((896, 4864), (3072, 3072), (4608, 3584), (2560, 9728), (18944, 3584), (7168, 2048), (5376, 21504))
BATCHES = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1536, 4096)
LARGEST_SPACED_BATCH = 128  # beyond it, the previous kernel hardly matters


class Cell(NamedTuple):
    shape: Shape
    m: int
    times: dict[Kernel, float]
    held_out: bool


@torch.no_grad()
def measure(path: Path) -> None:
    rows = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for n, k in FITTED_LAYERS + HELD_OUT_LAYERS:
            layers = cold_copies(random_layer(n, k), most=32)
            gpu, shape = layers[0]._target()
            for m in BATCHES:
                x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
                used = layers[: max(2, int(1e11 / (m * n * k)))]  # slow calls do not care about L2
                times = {}
                guesses = {kernel: estimate(kernel, gpu, shape, m) for kernel in contenders(gpu, shape, m)}
                for kernel in (kernel for kernel, guess in guesses.items() if guess < 1.6 * min(guesses.values())):
                    for layer in used:
                        layer.force_kernel(kernel.name)
                    modes = (False, True) if m <= LARGEST_SPACED_BATCH else (False,)
                    times[kernel.name] = round(statistics.mean(microseconds(used, x, spaced) for spaced in modes), 2)
                rows.append({"n": n, "k": k, "shape": shape, "m": m, "times": times})
            path.write_text(json.dumps({"gpu": gpu, "rows": rows}))


def read(path: Path) -> tuple[Gpu, list[Cell]]:
    data = json.loads(path.read_text())
    *traits, clusters = data["gpu"]
    gpu, cells = Gpu._make([*traits, tuple(clusters)]), []
    for row in data["rows"]:
        shape = Shape(*row["shape"])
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
        costs = Costs(*map(math.exp, logs))
        return [residual for cell in cells if not cell.held_out for residual in cell_residuals(cell, costs)]

    logs = least_squares(residuals, [math.log(value) for value in COSTS], bounds=(-9, 2.5), ftol=1e-4).x
    return Costs(*(float(f"{math.exp(value):.3g}") for value in logs))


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
    args = parser.parse_args()
    if args.action == "measure":
        measure(args.times)
    gpu, cells = read(args.times)
    costs = fit(gpu, cells) if args.action == "fit" else COSTS
    print(costs)
    check(gpu, cells, costs)


if __name__ == "__main__":
    main()
