"""Decode steps and short prompts as CUDA graphs, behind an ordinary DynamicCache.

A graph needs its keys and values at fixed addresses. So the cache in use is copied into buffers once, and from then on
holds views of them. Whatever else is done to it, such as reordering beams, replaces those views, and the next step
copies it in again.

While a cache lives there, steps only append, so no view of it changes. Before another moves in, the last gets a copy.
If any view is still held after that, it keeps the buffers, and new ones are made.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from qlinear.acceleration import glue
from qlinear.acceleration.decoder import Block, Decoder, attention
from qlinear.kernels.tiling import next_power_of_two

SHORTEST_SPAN, SHORTEST_PROMPT = 256, 32
MOST_PROMPT_TOKENS = 1024  # beyond this many, the GPU takes longer than the host does to launch its work


def span_for(length: int) -> int:
    """The slots that a step attends over. Each span needs graphs of its own."""
    unit = max(SHORTEST_SPAN, 1 << length.bit_length() >> 2)
    return -(-length // unit) * unit


def padded_count(count: int) -> int:
    return 1 if count == 1 else max(SHORTEST_PROMPT, next_power_of_two(count))


def is_worth_a_graph(batch: int, count: int) -> bool:
    return count == 1 or batch * padded_count(count) <= MOST_PROMPT_TOKENS


class Step:
    """The graph for a number of new tokens and a span, and its inputs.

    Fewer tokens are padded with copies of the last, at its position and slot. Those compute what it does, and so
    change neither the cache nor an activation scale.
    """

    def __init__(self, decoder: Decoder, pasts: list[Tensor], count: int, span: int, pool: Any) -> None:
        self._decoder, self._pasts, self._pool = decoder, pasts, pool
        batch, like = pasts[0].shape[1], pasts[0]
        self._tokens, self._positions = like.new_zeros(2, batch, count, dtype=torch.long)
        self._slots = like.new_zeros(count, dtype=torch.long)
        self._is_real = like.new_zeros(batch, span, dtype=torch.bool)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, past: int) -> Tensor:
        count = tokens.shape[1]
        if count == 1:
            self._slots.fill_(past)
        else:
            sources = torch.arange(len(self._slots), device=tokens.device).clamp(max=count - 1)
            tokens, positions = tokens[:, sources], positions[..., sources]
            torch.add(sources, past, out=self._slots)
        self._tokens.copy_(tokens)
        self._positions.copy_(positions)
        self._is_real[:, : past + count] = True if mask is None else mask
        if not tokens.is_cuda:
            return self._run()
        self._graph = self._graph or self._capture()
        self._graph.replay()
        return self._logits.clone()

    def _run(self) -> Tensor:
        span = self._is_real.shape[1]
        bias = self._decoder.attention_bias(self._slots, span, self._is_real)

        def attend(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            past = self._pasts[block.index]
            queries = glue.store_heads(qkv, cos, sin, block.attention, past, self._slots)
            keys, values = past[:, :, :, :span]
            return attention(queries, keys, values, bias, block.attention.scaling)

        return self._decoder.logits(self._decoder.body.embed_tokens(self._tokens), self._positions, attend, keep=1)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._slots.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._run()  # compiles; and a step that runs twice only writes the same slots twice
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._logits = self._run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph


class Replay:
    """The buffers of one batch size, their steps, and the cache that lives in them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._pasts: list[Tensor] = []  # for each block, [2, batch, heads, slots, head size]
        self._loans: list[Tensor] = []  # the same memory under other storages, which only views for callers share
        self._lent: list[StorageWeakRef] = []
        self._steps: dict[tuple[int, int], Step] = {}
        self._tenant: Callable[[], Any] = lambda: None
        self._views: list[tuple[Tensor, ...]] = []
        self._stream: torch.cuda.Stream | None = None

    def holds(self, cache: Any) -> bool:
        return cache is self._tenant() and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(cache.layers, self._views, strict=True)
        )

    def step(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        """The logits after the last of `tokens`, [batch, 1, vocabulary]."""
        (batch, count), past = tokens.shape, cache.get_seq_length()
        span = span_for(past + count)
        if tokens.is_cuda:  # all callers share the buffers
            last, self._stream = self._stream, torch.cuda.current_stream()
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)
        if not (self.holds(cache) and self._has_room(batch, span)):
            self._move_in(cache, batch, span)
        key = padded_count(count), span
        if key not in self._steps:
            self._steps[key] = Step(self._decoder, self._pasts, *key, self._pool)
        logits = self._steps[key](tokens, positions, mask, past)
        self._lend_views(cache, past + count)
        return logits

    def _has_room(self, batch: int, span: int) -> bool:
        complete = len(self._pasts) == len(self._decoder.blocks)  # or else memory ran out
        return complete and self._pasts[0].shape[1] == batch and self._pasts[0].shape[3] >= span

    def _lend_views(self, cache: Any, length: int) -> None:
        self._tenant, self._views = weakref.ref(cache), [loan.narrow(3, 0, length).unbind() for loan in self._loans]
        for layer, views in zip(cache.layers, self._views, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(*views)
            layer.keys, layer.values = views
            if layer.is_sliding:
                layer.cumulative_length = length

    def _move_in(self, cache: Any, batch: int, span: int) -> None:
        like, length = self._decoder.first_norm.weight, cache.get_seq_length()
        if self._has_room(batch, span) and self._vacate():
            torch._foreach_zero_(self._pasts)  # a mask would not hide a stale NaN
        else:  # whoever has views of the old buffers keeps them
            self._steps, self._pasts = {}, []
            self._pool = torch.cuda.graph_pool_handle() if like.is_cuda else None
        self._tenant, self._views, self._loans, self._lent = lambda: None, [], [], []
        for block, layer in zip(self._decoder.blocks, cache.layers, strict=True):
            if block.index == len(self._pasts):  # one at a time, so that the cache never exists twice
                size = block.attention.head_dim
                self._pasts.append(like.new_zeros(2, batch, block.attention.k_proj.out_features // size, span, size))
                torch._dynamo.maybe_mark_dynamic(self._pasts[-1], [1, 3])
            self._loans.append(from_dlpack(to_dlpack(self._pasts[block.index])))
            self._lent.append(StorageWeakRef(self._loans[-1].untyped_storage()))
            if length:
                keys, values = self._loans[-1][:, :, :, :length]
                layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        if length:  # so that it is known to live here, even if the step fails
            self._lend_views(cache, length)

    def _vacate(self) -> bool:
        """Takes back the loans. Returns whether no view of them is left anywhere."""
        self._move_out()
        self._tenant, self._views, self._loans = lambda: None, [], []
        return all(storage.expired() for storage in self._lent)

    def _move_out(self) -> None:
        """Gives the last cache memory of its own, if it is still in use."""
        cache = self._tenant()
        for layer, past in zip(cache.layers, self._pasts, strict=True) if cache is not None else ():
            layer.keys, layer.values = (
                part.clone() if part is not None and part.untyped_storage().data_ptr() == past.data_ptr() else part
                for part in (layer.keys, layer.values)
            )


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
