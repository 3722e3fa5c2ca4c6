"""The decode step as a CUDA graph, behind an ordinary DynamicCache.

A graph needs its keys and values at fixed addresses. So the cache in use is copied into buffers once, and from then on
holds views of them. Whatever else is done to it, such as reordering beams, replaces those views, and the next step
copies it in again.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from qlinear.acceleration import glue
from qlinear.acceleration.decoder import Block, Decoder

SHORTEST_SPAN = 256


def span_for(length: int) -> int:
    """The slots that a step attends over. Each span needs a graph, and wastes at most a third of its work."""
    unit = max(SHORTEST_SPAN, 1 << length.bit_length() >> 2)
    return -(-length // unit) * unit


class Replay:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._pasts: list[Tensor] = []  # for each block, [2, batch, heads, slots, head size]
        self._steps: dict[int, Callable[[], Tensor]] = {}  # by span
        self._tenant: Callable[[], Any] = lambda: None
        self._stream: torch.cuda.Stream | None = None
        self._views: list[tuple[Tensor, ...]] = []

    def holds(self, cache: Any) -> bool:
        return cache is self._tenant() and all(
            layer.keys is keys and layer.values is values
            for layer, (keys, values) in zip(cache.layers, self._views, strict=True)
        )

    def step(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        """The logits after one more token in each row."""
        length = cache.get_seq_length() + 1
        span = span_for(length)
        if tokens.is_cuda:  # all callers share the buffers
            last, self._stream = self._stream, torch.cuda.current_stream()
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)
        if not self.holds(cache) or span > self._pasts[0].shape[3]:
            self._move_in(cache, span)
        self._tokens.copy_(tokens)
        self._positions.copy_(positions)
        self._slot.fill_(length - 1)
        self._real[:, :length] = True if mask is None else mask
        if span not in self._steps:
            self._steps[span] = self._capture(functools.partial(self._run, span))
        logits = self._steps[span]().clone()

        self._views = [past[:, :, :, :length].unbind() for past in self._pasts]
        for layer, views in zip(cache.layers, self._views, strict=True):
            layer.keys, layer.values = views
            if layer.is_sliding:
                layer.cumulative_length = length
        return logits

    def _run(self, span: int) -> Tensor:
        _, batch, heads, _, size = self._pasts[0].shape
        allowed = self._real[:, :span] & (torch.arange(span, device=self._slot.device) <= self._slot)
        bias = torch.where(allowed, 0.0, -torch.inf).to(self._pasts[0].dtype).repeat_interleave(heads, dim=0)

        def attend(block: Block, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            past = self._pasts[block.index]
            # The queries that share a head of keys go in as that head's rows, so nothing is repeated.
            queries = glue.store_heads(qkv, cos, sin, block.attention, past, self._slot).view(
                batch * heads, 1, -1, size
            )
            keys, values = past.flatten(1, 2)[:, :, None, :span]
            scale = block.attention.scaling
            return scaled_dot_product_attention(queries, keys, values, bias[:, None, None], scale=scale).view(batch, -1)

        return self._decoder.logits(self._decoder.body.embed_tokens(self._tokens), self._positions, attend)

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if not self._slot.is_cuda:
            return run
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._slot.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # compiles; and running a step twice writes the same slot twice
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                logits = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    def _move_in(self, cache: Any, span: int) -> None:
        batch, heads, length, size = (like := cache.layers[0].keys).shape
        if (
            len(self._pasts) == len(cache.layers)
            and self._pasts[0].shape[1] == batch
            and self._pasts[0].shape[3] >= span
        ):
            self._move_out()
        else:  # the last cache keeps the old buffers
            self._steps, self._pasts = {}, []
            self._pool = torch.cuda.graph_pool_handle() if like.is_cuda else None
            self._tokens, self._positions = like.new_zeros(2, batch, 1, dtype=torch.long)
            self._slot, self._real = like.new_zeros(1, dtype=torch.long), like.new_zeros(batch, span, dtype=torch.bool)
        for index, layer in enumerate(cache.layers):  # one at a time, so that the cache never exists twice
            if index == len(self._pasts):
                self._pasts.append(like.new_empty(2, batch, heads, span, size))
                torch._dynamo.maybe_mark_dynamic(self._pasts[index], [1, 3])
            past = self._pasts[index].zero_()  # a mask would not hide a stale NaN
            keys, values = past[:, :, :, :length]
            layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        self._tenant = weakref.ref(cache)

    def _move_out(self) -> None:
        """Gives the last cache memory of its own, if it is still in use."""
        cache, self._tenant, self._views = self._tenant(), lambda: None, []
        for layer, past in zip(cache.layers, self._pasts, strict=True) if cache is not None else ():
            if layer.keys is not None and layer.keys.untyped_storage().data_ptr() == past.data_ptr():
                layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)
