"""Turns a model's forward pass into flat functions, each of which serves one kind of call at any size."""

import contextlib
import copy
import gc
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from transformers.utils import ModelOutput

from qlinear.acceleration import patterns
from qlinear.acceleration.caches import Fixed, Growing
from qlinear.acceleration.calls import MASK, POSITIONS, ROTATION, Call
from qlinear.acceleration.merging import Merges
from qlinear.acceleration.patches import Patches
from qlinear.acceleration.recorder import READS_VALUES, Recorder, UnrecordableError
from qlinear.acceleration.snapshot import LIVE_FIELDS
from qlinear.acceleration.spans import require_any_span
from qlinear.acceleration.twin import RestlessError, Twin
from qlinear.layers.linear import QuantLinear
from qlinear.notices import Notices

MOST_VARIANTS = 8  # of one kind of call. Code that needs more probably needs one for every size


class Program:
    """It takes a call's inputs, its mask if it has one, and then those of the cache."""

    def __init__(
        self, recorder: Recorder, output: ModelOutput, fields: list[str], cache_field: str, is_step: bool
    ) -> None:
        self.serves, self._expressions = recorder.size_functions()
        self._output_type, self._fields, self._cache_field = type(output), fields, cache_field
        self._live_fields = [name for name in LIVE_FIELDS if hasattr(output, name)]
        self.attention_kind = patterns.attention_kind(recorder.graph)
        nodes = (node for node in recorder.graph.nodes if node.op in ("get_attr", "call_module"))
        self._constants = types.SimpleNamespace(**{one.target: _constant(recorder, one, is_step) for one in nodes})
        code = recorder.graph.python_code("self")
        self.source, scope = code.src, dict(code.globals)
        exec(code.src, scope)
        self._function = scope.pop("forward")

    def __call__(self, sizes: tuple[int, ...], *inputs: Any) -> list[Tensor]:
        return self._function(self._constants, self._expressions(*sizes), *inputs)  # type: ignore[no-any-return]

    def output(self, model: Any, tensors: list[Tensor], cache: Any) -> ModelOutput:
        live = {name: getattr(model.base_model, name, None) for name in self._live_fields}
        return self._output_type(**dict(zip(self._fields, tensors, strict=True)), **live, **{self._cache_field: cache})


class Programs:
    """Those of one model, for as long as it does not change."""

    def __init__(self, model: Any, cache_keyword: str, notify: Callable[[str], None]) -> None:
        self.patches, self._merges = Patches(model), Merges(model)
        self._cache_keyword, self._notify = cache_keyword, notify
        self.recordings = 0
        self._found: dict[Hashable, list[Program]] = {}
        self._failures: dict[Hashable, str] = {}

    def find(self, model: Any, call: Call, cache: Growing | Fixed) -> tuple[Program, tuple[int, ...]]:
        """And the sizes to call it with. Raises UnrecordableError, and does so quickly from the second time on."""
        sizes = call.sizes() | cache.sizes
        mask_type = None if call.mask is None else call.mask.dtype
        kind = call.kind(), mask_type, cache.kind, tuple((name, min(size, 2)) for name, size in sizes.items())
        variants, values = self._found.setdefault(kind, []), tuple(sizes.values())
        if program := next((one for one in variants if one.serves(*values)), None):
            return program, values
        if len(variants) == MOST_VARIANTS:
            self._failures[kind] = "its code differs for too many sizes of input"
        if kind not in self._failures:
            notices, self.recordings = Notices(), self.recordings + 1
            with _collected_afterwards():
                try:
                    variants.append(self._record(model, call, cache, sizes, notices))
                except (torch.OutOfMemoryError, RestlessError, Warning):
                    raise
                except Exception as error:  # whatever a model's code does with a fake tensor that it cannot take
                    self._failures[kind] = _cause(error)
            for line in notices.lines():
                self._notify(line)
        if kind in self._failures:
            raise UnrecordableError(self._failures[kind])
        return variants[-1], values

    def _record(
        self, model: Any, call: Call, cache: Growing | Fixed, sizes: dict[str, int], notices: Notices
    ) -> Program:
        recorder, keywords = Recorder(sizes), copy.deepcopy(call.settings)
        rotation: list[Tensor] = []

        def rotate(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
            if position_ids is not keywords.get(POSITIONS) or not rotation:
                raise UnrecordableError("its rotary embedding changes with positions of its own")
            return tuple(part.to(x.dtype) for part in rotation)

        twin = Twin(model, self.patches, isinstance(cache, Fixed), rotate)
        with recorder.recording():
            symbols = recorder.sizes
            for name, tensor in call.inputs.items():
                shape = [symbols.get(dim, dim) for dim in call.dims(name)]  # type: ignore[arg-type]
                keywords[name] = recorder.input(recorder.fake(tensor, shape))
            rotation += [keywords.pop(name) for name in ROTATION if name in keywords]
            if call.mask is not None:
                width = symbols[cache.spans[0]] if cache.spans else symbols["past"] + symbols["length"]
                keywords[MASK] = recorder.input(recorder.fake(call.mask, (symbols["batch"], width)))
            keywords |= {name: recorder.fake(tensor) for name, tensor in call.carried.items()}
            stand_in = keywords[self._cache_keyword] = cache.stand_in(recorder)
            output = type(model).forward(twin.model, **keywords)
            cache.finish(stand_in)
            fields = {name: one for name, one in output.items() if name not in LIVE_FIELDS and one is not stand_in}
            if len(caches := [name for name, one in output.items() if one is stand_in]) != 1:
                raise UnrecordableError("it does not return the cache that it was given")
            if others := [name for name, one in fields.items() if not isinstance(one, Tensor)]:
                raise UnrecordableError(f"it also returns {others[0]}")
            recorder.graph.output(recorder.nodes_of([*fields.values()]))
        twin.require_unchanged()
        patterns.fuse(recorder)
        require_any_span(recorder.graph, [recorder.sizes[name] for name in cache.spans])
        self._merges.apply(recorder, notices)
        return Program(recorder, output, [*fields], caches[0], isinstance(cache, Fixed))


@contextlib.contextmanager
def _collected_afterwards() -> Iterator[None]:
    """A recording leaves cycles, which would keep a deleted model's weights alive. Young ones are quick to find."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.collect(generation=0)
        if was_enabled:
            gc.enable()


def _constant(recorder: Recorder, node: fx.Node, is_step: bool) -> Any:
    """A tensor, or a layer's forward."""
    constant = recorder.constants[node.target]  # type: ignore[index]
    if not isinstance(constant, QuantLinear):
        return constant if node.op == "get_attr" else constant.forward
    return constant.bound(patterns.value_of(node.all_input_nodes[0]).dtype, is_step)


def _cause(error: Exception) -> str:
    if isinstance(error, UnrecordableError):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return READS_VALUES
    detail = str(error).strip().partition("\n")[0]
    return f"its code does not run on fake tensors ({type(error).__name__}: {detail})"
