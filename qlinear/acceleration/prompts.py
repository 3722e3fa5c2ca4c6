"""Short prompts as CUDA graphs, since the host would take longer to launch their work than the GPU to do it."""

import types
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from qlinear.acceleration.caches import Growing, window_of
from qlinear.acceleration.calls import KEPT, POSITIONS, Call
from qlinear.acceleration.graphs import Graph, new_pool
from qlinear.acceleration.programs import Programs
from qlinear.acceleration.recorder import UnrecordableError
from qlinear.kernels.tiling import next_power_of_two

SHORTEST_PROMPT, MOST_TOKENS = 32, 1024


def padded_count(count: int) -> int:
    return max(SHORTEST_PROMPT, next_power_of_two(count))


class Prompt:
    """For an empty cache, and the last token's logits. Fewer tokens are padded on the right with copies of the last,
    which causal attention or else the mask hides."""

    def __init__(self, programs: Programs, model: Any, call: Call, pool: Any) -> None:
        for self._needs_mask in (False, True):
            padded = self._padded(call)
            self.program, sizes = programs.find(model, padded, Growing(call.cache, past=0))
            if self.program.attention_kind == "nothing":
                raise UnrecordableError("its attention would see the padding")
            if self.program.attention_kind == "order" or padded.mask is not None:
                break
        self._inputs = [one.clone() for one in padded.tensors()]
        self._layers: list[int] = []  # those whose keys and values follow the program's outputs
        program, indices, count = self.program, self._layers, len(call.cache.layers)

        def run(*inputs: Tensor) -> list[Tensor]:
            heads: dict[int, tuple[Tensor, ...]] = {}
            layers = [types.SimpleNamespace(update=lambda *new, i=i: heads.setdefault(i, new)) for i in range(count)]
            outputs = program(sizes, *inputs, layers)
            indices[:] = heads
            return outputs + [part for both in heads.values() for part in both]

        self._graph = Graph(run, self._inputs, pool)

    def __call__(self, call: Call) -> list[Tensor]:
        """Leaves the cache with views of the graph's memory."""
        for own, given in zip(self._inputs, self._padded(call).tensors(), strict=True):
            own.copy_(given)
        results = self._graph.run()
        split = len(results) - 2 * len(self._layers)
        outputs, heads = results[:split], results[split:]
        for index, keys, values in zip(self._layers, heads[::2], heads[1::2], strict=True):
            layer = call.cache.layers[index]
            window = window_of(layer)
            start = max(0, call.length - window + 1) if window else 0
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = (part.narrow(2, start, call.length - start) for part in (keys, values))
            if window:
                layer.cumulative_length = call.length
        return [one.clone() for one in outputs]

    def _padded(self, call: Call) -> Call:
        count = padded_count(call.length)
        sources = torch.arange(count, device=call.device).clamp_(max=call.length - 1)
        inputs = {name: one.index_select(call.dims(name).index("length"), sources) for name, one in call.inputs.items()}
        mask = sources.new_ones(call.batch, call.length) if call.mask is None and self._needs_mask else call.mask
        mask = None if mask is None else torch.nn.functional.pad(mask, (0, count - call.length))
        settings = {name: value for name, value in call.settings.items() if name != KEPT}
        return call._replace(inputs=inputs | {KEPT: sources[-1:]}, mask=mask, settings=settings, length=count)


class Prompts:
    """Those of one batch size."""

    def __init__(self, programs: Programs) -> None:
        self._programs, self._batch, self._pool = programs, 0, None
        self._prompts: dict[Hashable, Prompt] = {}

    def find(self, model: Any, call: Call) -> Prompt:
        if call.batch != self._batch or not self._prompts:
            self._batch, self._prompts, self._pool = call.batch, {}, new_pool(call.device)
        mask_type = None if call.mask is None else call.mask.dtype
        key = call.kind(), mask_type, padded_count(call.length), Growing(call.cache, past=0).kind
        if key not in self._prompts:
            self._prompts[key] = Prompt(self._programs, model, call, self._pool)
        return self._prompts[key]


def is_worth_a_graph(call: Call) -> bool:
    is_short = call.length > 1 and call.batch * padded_count(call.length) <= MOST_TOKENS
    return is_short and call.settings.get(KEPT) == 1 and POSITIONS in call.inputs
