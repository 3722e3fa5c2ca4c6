"""Fits the cost model of qlinear/kernels/expert_plans.py to a GPU. It takes the commands of evals.tune."""

import functools
import itertools
import json
from pathlib import Path
from typing import Any

import torch

from evals import fitting
from qlinear import QuantExperts
from qlinear.bench.experts import Sizes, block_microseconds, random_blocks, random_routings
from qlinear.kernels import ops
from qlinear.kernels.catalog import Gpu, shape_of, usable_kernels
from qlinear.kernels.expert_plans import COSTS, Load, contenders, estimate
from qlinear.kernels.families import FAMILIES, Kernel
from qlinear.kernels.layout import Layout

# OLMoE, Qwen1.5-MoE, Qwen3-Next, Phi-3.5-MoE, Llama 4 Scout, gpt-oss, and a quarter of DeepSeek-V2.
FITTED_BLOCKS = (
    *((64, 8, 2048, 1024), (60, 4, 2048, 1408), (512, 10, 2048, 512), (16, 2, 4096, 6400)),
    *((16, 1, 5120, 8192), (32, 4, 2880, 2880), (160, 6, 5120, 384)),
)
HELD_OUT_BLOCKS = ((128, 8, 2048, 768), (8, 2, 4096, 14336), (256, 8, 7168, 256))  # Qwen3, Mixtral, DeepSeek-V3
SCHEMES = ("w4a16", "fp8-block", "w4a8-fp8", "w4a8-int8")  # between them, every family
BATCHES, HELD_OUT_BATCHES = (1, 3, 12, 48, 192, 768, 3072), (1, 8, 32, 128, 512, 4096)
WORTH_TIMING, MOST_PER_FAMILY = 1.5, 9  # times the best estimate
# In microseconds: the other steps of a block, which no choice of kernel changes.
STEP_COSTS = {"steps": 9.36, "steps_per_mb": 0.297}


def time_block(blocks: list[QuantExperts], sizes: Sizes, tokens: int) -> list[dict[str, float]]:
    """Of the whole block, with each kernel on one projection, and the first of its own on the other."""
    x, routings = torch.randn(tokens, sizes.hidden, device="cuda", dtype=torch.bfloat16), random_routings(sizes, tokens)
    ranked, times = [], []
    for grouped in blocks[0].projections():
        gpu, shape = grouped.target()
        load = Load(shape, sizes.experts, tokens * sizes.top_k)
        guesses = {kernel: estimate(kernel, gpu, load) for kernel in contenders(gpu, load)}
        limit = WORTH_TIMING * min(guesses.values())
        ranked.append(sorted((kernel for kernel in guesses if guesses[kernel] < limit), key=guesses.__getitem__))

    def time(side: int, kernel: Kernel) -> float:
        for block, other in itertools.product(blocks, (0, 1)):
            block.projections()[other].force(kernel if other == side else ranked[other][0])
            block._most_direct_pairs = 0
        return block_microseconds(blocks, x, routings)

    for side, kernels in enumerate(ranked):
        families = [[kernel for kernel in kernels if kernel.instance.family == family] for family in FAMILIES]
        chosen = [kernel for kernel in kernels if any(kernel in own[:MOST_PER_FAMILY] for own in families)]
        there = {kernel: time(side, kernel) for kernel in chosen}
        # Long calls throttle the clock, which would penalize whichever kernel is timed later.
        back = {kernel: time(side, kernel) for kernel in reversed(chosen)} if tokens >= 512 else there
        times.append({kernel.name: round((there[kernel] + back[kernel]) / 2, 2) for kernel in chosen})
    return times


@torch.no_grad()
def measure(path: Path, schemes: list[str]) -> None:
    if not ops.describe_gpu(torch.cuda.current_device()).hopper:
        raise SystemExit("Off Hopper, experts go by the dense layers' constants, which evals.tune fits.")
    rows = []
    for scheme, sizes in itertools.product(schemes, map(Sizes._make, FITTED_BLOCKS + HELD_OUT_BLOCKS)):
        blocks = random_blocks(sizes, scheme)
        layouts = [one.outline.layout for one in blocks[0].projections()]
        rows += [
            {"scheme": scheme, "sizes": sizes, "layouts": layouts, "m": m, "times": time_block(blocks, sizes, m)}
            for m in (HELD_OUT_BATCHES if sizes in HELD_OUT_BLOCKS else BATCHES)
        ]
        path.write_text(json.dumps({"gpu": blocks[0].projections()[0].target()[0], "rows": rows}))


def read(path: Path) -> tuple[list[fitting.Cell], fitting.Costs]:
    data = json.loads(path.read_text())
    gpu, cells = fitting.stored_gpu(data["gpu"]), []
    for row in data["rows"]:
        sizes, layouts = Sizes(*row["sizes"]), [Layout(*layout) for layout in row["layouts"]]
        loads = [Load(shape_of(one, one.k, gpu), sizes.experts, row["m"] * sizes.top_k) for one in layouts]
        for side in (0, 1):
            load, other, times = loads[side], loads[1 - side], row["times"][side]
            beside = usable_kernels(gpu, other.shape)[next(iter(row["times"][1 - side]))], other
            timed = {kernel: times[kernel.name] for kernel in contenders(gpu, load) if kernel.name in times}
            guess = functools.partial(_block_estimate, gpu, sizes, load, beside)
            cells.append(fitting.Cell(timed, guess, sizes in HELD_OUT_BLOCKS))
    return cells, COSTS | STEP_COSTS


def _block_estimate(gpu: Gpu, sizes: Sizes, load: Load, beside: tuple[Kernel, Load], kernel: Kernel, costs: Any) -> Any:
    megabytes = load.pairs * (4 * sizes.hidden + 6 * sizes.inner) / 1e6
    steps = costs["steps"] + megabytes * costs["steps_per_mb"]
    return steps + estimate(kernel, gpu, load, costs) + estimate(beside[0], gpu, beside[1], costs)


if __name__ == "__main__":
    fitting.main(__doc__, SCHEMES, measure, read)
