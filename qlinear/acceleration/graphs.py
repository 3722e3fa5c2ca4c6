"""A function on fixed tensors as a CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Graph:
    """Each run overwrites the outputs of the last, and perhaps those of other graphs in its pool."""

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], pool: Any) -> None:
        self._function, self._inputs, self._pool = function, inputs, pool
        self._graph = torch.cuda.CUDAGraph() if inputs[0].is_cuda else None
        self.is_captured = False
        self.obstacle: str | None = None  # with one, it runs without a graph

    def run(self) -> list[Tensor]:
        if self._graph is None or self.obstacle:
            return self._function(*self._inputs)
        if self.is_captured:
            self._graph.replay()
            return self._outputs
        caller, stream = torch.cuda.current_stream(), side_stream(self._inputs[0].device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                outputs = self._function(*self._inputs)  # the result, since a second run would advance a state twice
                self._capture(self._graph)
        finally:
            caller.wait_stream(stream)
        for tensor in outputs:
            tensor.record_stream(caller)
        for tensor in self._inputs:  # a step that started in vain may still be running when they are freed
            tensor.record_stream(stream)
        return outputs

    def _capture(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            self._outputs: list[Tensor] = self._function(*self._inputs)
        except RuntimeError as error:  # it has just run, so this is an op that copies to the host, or lack of memory
            self.obstacle = str(error).partition("\n")[0]
        finally:
            graph.capture_end()
        self.is_captured = self.obstacle is None


def new_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
