"""Fits STEP_CHANGES, in qlinear/kernels/hopper_costs.py, to a GPU. It takes the commands of evals.tune."""

import copy
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evals import fitting
from evals.tune import plausible_kernels, worth_timing
from qlinear import QuantLinear
from qlinear.bench.timing import microseconds, random_linear
from qlinear.kernels import decoder, hopper_costs
from qlinear.kernels.catalog import Gpu, shape_of
from qlinear.kernels.families import Kernel, Shape
from qlinear.kernels.layout import Layout

HEAD, SLOTS = 128, 256
COPIES = 4  # of a block, which push each other out of L2


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    shared_heads: int  # of keys and values

    @property
    def layers(self) -> tuple[tuple[int, int], ...]:
        """N and K of q/k/v, o, gate/up and down."""
        hidden, inner, heads, shared = self
        return ((heads + 2 * shared) * HEAD, hidden), (hidden, heads * HEAD), (2 * inner, hidden), (hidden, inner)


# Qwen2.5 1.5B and 32B, Llama 3.2 3B and 3.1 8B; Qwen3 4B and 14B, and Qwen2.5 7B.
FITTED_BLOCKS = ((1536, 8960, 12, 2), (5120, 27648, 40, 8), (3072, 8192, 24, 8), (4096, 14336, 32, 8))
HELD_OUT_BLOCKS = ((2560, 9728, 32, 8), (5120, 17408, 40, 8), (3584, 18944, 28, 4))
SCHEMES = ("w4a16", "w4a8-fp8", "w4a8-int8", "fp8-block")
BATCHES, HELD_OUT_BATCHES = (1, 8, 16, 32, 64), (1, 4, 12, 24, 48)


def block_microseconds(layers: list[list[QuantLinear]], sizes: Sizes, m: int) -> float:
    """Of a decoder's block, as `accelerate` runs it."""
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    norm = random(sizes.hidden), 0.0, 1e-5
    past = random(2, m, sizes.shared_heads, SLOTS, HEAD).unbind()
    mask, rotation = random(m, 1, 1, SLOTS), (random(m, 1, 1, HEAD), random(m, 1, 1, HEAD))
    slot = torch.tensor(SLOTS - 1, device="cuda")

    def block(qkv: QuantLinear, o: QuantLinear, gate_up: QuantLinear, down: QuantLinear, x: Tensor) -> Tensor:
        residual, y = decoder.add_and_norm(x, x, *norm)
        heads = qkv(y).view(m, 1, -1, HEAD).transpose(1, 2)
        queries, keys, values = heads.split([sizes.heads, sizes.shared_heads, sizes.shared_heads], 1)
        y = decoder.attend(queries, past[0], past[1], mask, 0.1, 0.0, None, (keys, values, slot), rotation, True)
        _, y = decoder.add_and_norm(o(y.flatten(2)), residual, *norm)
        gates, ups = gate_up(y).chunk(2, -1)
        return down(decoder.gate(gates, ups, "silu"))  # type: ignore[no-any-return]

    blocks = [functools.partial(block, *own) for own in zip(*layers, strict=True)]
    return microseconds(blocks, random(m, 1, sizes.hidden))


def time_layers(layers: list[list[QuantLinear]], sizes: Sizes, m: int) -> Iterator[dict[str, Any]]:
    """The block's time with each kernel on one layer. The others have the best so far."""

    def force(copies: list[QuantLinear], name: str) -> None:
        for layer in copies:
            layer.force_kernel(name)

    names = [worth_timing(*copies[0]._target(), m, in_step=True) for copies in layers]
    for copies, own in zip(layers, names, strict=True):
        force(copies, own[0])
    for copies, own in zip(layers, names, strict=True):
        times = {}
        for name in own:
            force(copies, name)
            times[name] = round(block_microseconds(layers, sizes, m), 2)
        force(copies, min(times, key=times.__getitem__))
        yield {"layout": copies[0].packed.layout, "m": m, "times": times}


@torch.no_grad()
def measure(path: Path, schemes: list[str]) -> None:
    rows = []
    for scheme, sizes in itertools.product(schemes, map(Sizes._make, FITTED_BLOCKS + HELD_OUT_BLOCKS)):
        made = [QuantLinear.from_float(random_linear(*shape), scheme) for shape in sizes.layers]
        layers = [[copy.deepcopy(layer) for _ in range(COPIES)] for layer in made]
        held_out = sizes in HELD_OUT_BLOCKS
        for m in HELD_OUT_BATCHES if held_out else BATCHES:
            rows += [row | {"scheme": scheme, "held_out": held_out} for row in time_layers(layers, sizes, m)]
        path.write_text(json.dumps({"gpu": made[0]._target()[0], "rows": rows}))


def read(path: Path) -> tuple[list[fitting.Cell], fitting.Costs]:
    data = json.loads(path.read_text())
    gpu, cells = fitting.stored_gpu(data["gpu"]), []
    for row in data["rows"]:
        layout, m = Layout(*row["layout"]), row["m"]
        shape = shape_of(layout, layout.k, gpu)
        times = {one: row["times"][one.name] for one in plausible_kernels(gpu, shape, m) if one.name in row["times"]}
        # The layer's share of the block's time is taken to be what it needs alone.
        rest = min(times.values()) - min(hopper_costs.estimate(kernel, gpu, shape, m) for kernel in times)
        shares = {kernel: time - rest for kernel, time in times.items()}
        cells.append(fitting.Cell(shares, functools.partial(_estimate, gpu, shape, m), row["held_out"]))
    return cells, hopper_costs.STEP_CHANGES


def _estimate(gpu: Gpu, shape: Shape, m: int, kernel: Kernel, changes: Any) -> Any:
    return hopper_costs.estimate(kernel, gpu, shape, m, hopper_costs.COSTS | changes, in_step=True)


if __name__ == "__main__":
    fitting.main(__doc__, SCHEMES, measure, read)
