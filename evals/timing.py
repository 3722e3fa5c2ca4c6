"""Times a layer as a model meets it: weights cold, launches back to back in a CUDA graph."""

import copy
import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qlinear import QuantLinear

COLD_BYTES = 160 * 2**20  # about three times an H100's L2
ROUNDS = 3


def random_layer(n: int, k: int) -> QuantLinear:
    return QuantLinear.from_float(torch.nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16))


def cold_copies(layer: QuantLinear, most: int = 80) -> list[QuantLinear]:
    """Enough copies that none is still in L2 when its turn comes again, or `most` of a tiny layer."""
    return [copy.deepcopy(layer) for _ in range(min(most, max(3, -(-COLD_BYTES // layer.codes.nbytes))))]


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one memory pool alive for all timings. Otherwise each dead graph would hold on to its own."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.zeros(1, device="cuda")
    return graph


def microseconds(layers: Sequence[Callable[[Tensor], Tensor]], x: Tensor, spaced: bool) -> float:
    """Median time per call. `spaced` puts a tiny ordinary kernel before each call, and counts it."""
    spacer = torch.zeros(1, device=x.device)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=_pool_owner().pool())
    for layer in layers:
        if spaced:
            spacer.add_(1)
        layer(x)
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(float(marks[i].elapsed_time(marks[i + 1])) for i in range(ROUNDS)) * 1e3 / len(layers)
