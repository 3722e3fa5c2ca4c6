"""Times a layer as a model meets it: weights cold, launches back to back in a CUDA graph."""

import copy
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

COLD_CACHES = 3  # rotate over this many times the L2's size
LEAST_CALLS = 8  # in a graph, so that its own launch counts for little
ROUNDS = 3

Layer = TypeVar("Layer", bound=nn.Module)


def random_linear(n: int, k: int) -> nn.Linear:
    linear = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    linear.weight.normal_(std=k**-0.5)
    return linear


def size_in_bytes(layer: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in layer.state_dict().values())


def cold_copies(layer: Layer, most: int = 256) -> list[Layer]:
    """A rotation in which no copy is still in L2 when its turn comes again; or `most` copies of a tiny layer."""
    cache = torch.cuda.get_device_properties().L2_cache_size
    count = min(most, max(2, -(-COLD_CACHES * cache // size_in_bytes(layer))))
    return [copy.deepcopy(layer) for _ in range(count)] * -(-LEAST_CALLS // count)


@functools.cache
def _capture_context() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """One stream and one memory pool for all timings. Otherwise each dead graph would hold on to its own pool."""
    stream, owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(owner, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, owner


def microseconds(layers: Sequence[Callable[[Tensor], Tensor]], x: Tensor, spaced: bool = False) -> float:
    """Median time per call. `spaced` puts a tiny ordinary kernel before each call, and counts it."""
    stream, owner = _capture_context()
    spacer = torch.zeros(1, device=x.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        layers[0](x)  # cuBLAS cannot set itself up during a capture
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=owner.pool())  # torch.cuda.graph would empty the allocator's cache each time
        try:
            for layer in layers:
                if spaced:
                    spacer.add_(1)
                layer(x)
        finally:
            graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
        for mark in marks:
            graph.replay()
            mark.record()
    marks[-1].synchronize()
    return statistics.median(float(marks[i].elapsed_time(marks[i + 1])) for i in range(ROUNDS)) * 1e3 / len(layers)
