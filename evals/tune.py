"""Fits the heuristic's cost model to a GPU.

python -m evals.tune measure times.json    # on the GPU: every plausible kernel, on layers of real models
python -m evals.tune fit times.json        # anywhere: prints constants for hopper_costs.py, or else portable_costs.py
python -m evals.tune check times.json      # how far the present constants are from the best kernels
"""

import functools
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch

from evals import fitting
from qlinear import QuantLinear
from qlinear.bench.timing import cold_copies, microseconds, random_linear
from qlinear.kernels import expansion, hopper_costs, portable_costs
from qlinear.kernels.catalog import Gpu, shape_of, usable_kernels
from qlinear.kernels.families import Kernel, Shape
from qlinear.kernels.heuristic import contenders, estimate
from qlinear.kernels.layout import Layout

# (N, K) from Llama, Qwen, Gemma, Phi, DeepSeek, SmolLM and tensor-parallel shards.
FITTED_LAYERS = (
    *((1536, 576), (1024, 4096), (2048, 8192), (4096, 4096), (6144, 4096)),
    *((9728, 2560), (16384, 3072), (3584, 18944), (27648, 5120)),
)
HELD_OUT_LAYERS = ((2560, 4096), (8192, 2048), (32768, 512), (7168, 5120), (3584, 14336))
SCHEMES = ("w4a16", "w8a16", "w4a8-fp8", "w4a8-int8", "fp8-block", "fp8-channel")  # between them, every constant
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 768, 3072)
HELD_OUT_BATCHES = (1, 3, 7, 13, 17, 41, 100, 200, 333, 1111, 4095)
WORTH_TIMING, MOST_OF_A_KIND = 1.4, 8  # times the best estimate; of one family and count of teams
LARGEST_SPACED_BATCH = 128  # beyond it, the previous kernel hardly matters
MOST_FLOPS = 3e11  # in a call; longer ones throttle the clock, and so penalize whichever kernel is timed later


def plausible_kernels(gpu: Gpu, shape: Shape, m: int) -> list[Kernel]:
    return contenders(gpu, shape, m, [*usable_kernels(gpu, shape).values()])


def worth_timing(gpu: Gpu, shape: Shape, m: int, in_step: bool = False) -> list[str]:
    """By name, from the heuristic's choice on."""
    guesses = {kernel: estimate(kernel, gpu, shape, m, in_step) for kernel in plausible_kernels(gpu, shape, m)}
    limit = WORTH_TIMING * min(guesses.values())
    ranked = sorted((kernel for kernel in guesses if guesses[kernel] < limit), key=guesses.__getitem__)
    kinds: dict[tuple[str, int], list[str]] = {}
    for kernel in ranked:
        kinds.setdefault((kernel.instance.family, kernel.teams), []).append(kernel.name)
    return [name for names in kinds.values() for name in names[:MOST_OF_A_KIND]]


def time_kernels(layers: list[QuantLinear], m: int) -> dict[str, float]:
    gpu, shape = layers[0]._target()
    n, k = layers[0].out_features, layers[0].in_features
    x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
    layers = layers[: max(2, int(1e11 / (m * n * k)))]  # slow calls do not care about L2
    modes = (False, True) if m <= LARGEST_SPACED_BATCH else (False,)
    times, names = {}, worth_timing(gpu, shape, m)
    may_expand = not gpu.hopper and math.isfinite(portable_costs.pace_of(gpu).library)
    if may_expand and m >= expansion.FEWEST_TOKENS and expansion.NAME in layers[0].available_kernels():
        names.append(expansion.NAME)
    for name in names:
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


def read(path: Path) -> tuple[list[fitting.Cell], fitting.Costs]:
    data = json.loads(path.read_text())
    gpu, cells = fitting.stored_gpu(data["gpu"]), []
    for row in data["rows"]:
        shape = shape_of(Layout(*row["layout"]), row["k"], gpu)
        kernels = {kernel.name: kernel for kernel in plausible_kernels(gpu, shape, row["m"])} | {expansion.NAME: None}
        times = {kernel: row["times"][name] for name, kernel in kernels.items() if name in row["times"]}
        guess = functools.partial(_estimate, gpu, shape, row["m"])
        cells.append(fitting.Cell(times, guess, (row["n"], row["k"]) in HELD_OUT_LAYERS))
    return cells, (hopper_costs if gpu.hopper else portable_costs).COSTS


def _estimate(gpu: Gpu, shape: Shape, m: int, kernel: Kernel | None, costs: Any) -> Any:
    if kernel is None:
        return portable_costs.estimate_expanded(gpu, shape, m, costs)
    return (hopper_costs if gpu.hopper else portable_costs).estimate(kernel, gpu, shape, m, costs)


if __name__ == "__main__":
    fitting.main(__doc__, SCHEMES, measure, read)
