"""A function on fixed tensors as a CUDA graph."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_lock = threading.RLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}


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
        with _turn(self._inputs[0].device):
            if not self.is_captured:
                return self._run_and_capture(self._graph)
            self._graph.replay()
        return self._outputs

    def _run_and_capture(self, graph: torch.cuda.CUDAGraph) -> list[Tensor]:
        caller, stream = torch.cuda.current_stream(), side_stream(self._inputs[0].device)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                outputs = self._function(*self._inputs)  # the result, since a second run would advance a state twice
                self._capture(graph)
        finally:
            caller.wait_stream(stream)
        for tensor in outputs:
            tensor.record_stream(caller)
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


def await_graphs(device: torch.device) -> None:
    """Has the current stream wait for every graph that was launched, such as a step that started in vain, and the
    next graph wait for this stream."""
    if device.type == "cuda":
        with _turn(device):
            pass


def new_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _turn(device: torch.device) -> Iterator[None]:
    """No two graphs may overlap, since those of all models share one cuBLAS workspace."""
    with _lock:
        stream = torch.cuda.current_stream(device)
        if (last := _last_streams.get(device, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[device] = stream
        yield
