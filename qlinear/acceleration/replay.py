"""Decode steps as CUDA graphs, each of which can start before `generate` asks for it."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlinear.acceleration.buffers import Shelf, shelves_for, span_for
from qlinear.acceleration.caches import Fixed
from qlinear.acceleration.calls import POSITIONS, ROTATION, TOKENS, Call
from qlinear.acceleration.graphs import Graph, await_graphs, new_pool, side_stream
from qlinear.acceleration.programs import Programs
from qlinear.acceleration.recorder import UnrecordableError

MOST_STEPS = 32  # that are kept. A window needs a new one whenever its tokens move
MOST_MISSES = 2  # in one generate, after which no step starts early


class Step:
    """A program on given buffers, with inputs of its own."""

    def __init__(self, programs: Programs, model: Any, call: Call, shelves: list[Shelf], past: int, pool: Any) -> None:
        slots = [shelf.slots(past) for shelf in shelves if shelf.has_slots]
        span = max((one.start + one.size for one in slots), default=span_for(past + 1))
        self._inputs = {name: one.new_empty(one.shape) for name, one in call.inputs.items()}
        self._mask = torch.zeros(call.batch, span, dtype=torch.bool, device=call.device)
        self._past = torch.zeros((), dtype=torch.long, device=call.device)
        tensors = {place: one for shelf in shelves for place, one in shelf.seen(past).items()}
        cache = Fixed(call.cache, slots, tensors, self._past, span)
        masks = [self._mask] if slots else []
        self.program, sizes = programs.find(model, call._replace(mask=next(iter(masks), None)), cache)
        arguments = *self._inputs.values(), *masks, self._past, *tensors.values()
        self._graph = Graph(functools.partial(self.program, sizes), arguments, pool)
        self.outputs: list[Tensor] = []

    def can_continue(self, sequences: Tensor) -> bool:
        """From their last tokens, with nothing else from the host."""
        tokens = self._inputs.get(TOKENS)
        fits = tokens is not None and (len(tokens), tokens.device) == (len(sequences), sequences.device)
        return fits and self._graph.is_captured and ROTATION[0] not in self._inputs

    def fill(self, call: Call, past: int) -> None:
        for name, own in self._inputs.items():
            own.copy_(call.inputs[name])
        self._mask[:, : past + 1] = True if call.mask is None else call.mask
        self._mask[:, past + 1 :] = False
        self._past.fill_(past)

    def advance(self, tokens: Tensor, past: int) -> None:
        """Changes the last inputs as `generate` usually does."""
        if POSITIONS in self._inputs:
            self._inputs[POSITIONS].add_(1)
        self._inputs[TOKENS].copy_(tokens)
        self._mask[:, past] = True
        self._past.fill_(past)

    def has_inputs_of(self, call: Call, past: int) -> bool:
        """It compares on the host, since a kernel might have to wait for room beside the step's."""
        mask = self._mask.cpu()[:, : past + 1]
        has_mask = bool(mask.all()) if call.mask is None else torch.equal(mask, call.mask.cpu().bool())
        return has_mask and all(torch.equal(own.cpu(), call.inputs[name].cpu()) for name, own in self._inputs.items())

    def run(self, notify: Callable[[str], None]) -> None:
        self.outputs = self._graph.run()
        if self._graph.obstacle:
            notify(
                f"accelerate runs decode steps without a CUDA graph, since its capture failed: {self._graph.obstacle}"
            )


class Last(NamedTuple):
    """The step that ran last, or is still running."""

    step: Step
    key: Hashable
    past: int
    is_early: bool = False  # whether nobody has asked for it yet


class Replay:
    """The buffers of one batch size, their steps, and the cache that lives in them."""

    def __init__(self, programs: Programs, notify: Callable[[str], None], device: torch.device) -> None:
        self._programs, self._notify = programs, notify
        self._shelves: dict[Any, Shelf] = {}
        self._steps: dict[Hashable, Step] = {}
        self._pool: Any = None
        self._refusals: dict[Hashable, str] = {}
        # So that a step which started in vain is over before what it reads is freed.
        weakref.finalize(self, await_graphs, device).atexit = False
        self.start_generating()

    def start_generating(self) -> None:
        self._last: Last | None = None
        self._misses = 0

    def step(self, model: Any, call: Call, past: int) -> Any:
        if cause := self._refusals.get(call.kind()):  # before the cache is copied in vain
            raise UnrecordableError(cause)
        is_at_home = bool(self._shelves) and all(shelf.holds(call.cache, past) for shelf in self._shelves.values())
        is_running = is_at_home and self._claim_early_step(call, past)
        self._last = None
        await_graphs(call.device)
        if not is_at_home:
            self.move_in(call, past)
        step = self._steps.get(key := self._key(call, past)) or self._new_step(model, call, past, key)
        if not is_running:
            step.fill(call, past)
            step.run(self._notify)
        outputs = [one.clone() for one in step.outputs]
        await_graphs(call.device)
        for shelf in self._shelves.values():
            shelf.extend(call.cache, past + 1)
        self._last = Last(step, key, past)
        return step.program.output(model, outputs, call.cache)

    def start_early(self, sequences: Tensor) -> None:
        """Starts the next step on a stream of its own, so that the GPU works while the host looks at these tokens.

        If generation stops instead, the step has written only a slot that no cache sees. A recurrent state would be
        lost, so it never starts early.
        """
        if self._last is None or self._last.is_early or self._misses >= MOST_MISSES:
            return
        step, key, past, _ = self._last
        has_room = all(one.has_slots and past + 1 - one.start < one.slots(past).size for one in self._shelves.values())
        if not (has_room and step.can_continue(sequences)):
            return
        with torch.cuda.device(sequences.device), torch.inference_mode(False):
            await_graphs(sequences.device)
            step.advance(sequences[:, -1:], past + 1)
            (stream := side_stream(sequences.device)).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step.run(self._notify)
        self._last = Last(step, key, past + 1, is_early=True)

    def _claim_early_step(self, call: Call, past: int) -> bool:
        if self._last is None or not self._last.is_early:
            return False
        step, key, its_past, _ = self._last
        is_right = (key, its_past) == (self._key(call, past), past) and step.has_inputs_of(call, past)
        self._misses += not is_right
        return is_right

    def move_in(self, call: Call, past: int) -> None:
        self._last = None
        await_graphs(call.device)
        wanted, old = shelves_for(call.cache, call.device), self._shelves
        if wanted != {key: [*shelf.buffers] for key, shelf in old.items()}:
            self._steps.clear()
        shelves, self._shelves = {key: old.get(key) or Shelf(*key) for key in wanted}, {}  # until all have moved
        for key, shelf in shelves.items():
            if not shelf.holds(call.cache, past):
                shelf.move_in(call.cache, wanted[key], past, self._steps.clear)
        self._shelves = shelves
        await_graphs(call.device)
        if not self._steps:
            self._pool = new_pool(call.device)

    def _new_step(self, model: Any, call: Call, past: int, key: Hashable) -> Step:
        if len(self._steps) == MOST_STEPS:
            del self._steps[next(iter(self._steps))]
        try:
            self._steps[key] = Step(self._programs, model, call, [*self._shelves.values()], past, self._pool)
        except UnrecordableError as error:
            self._refusals[call.kind()] = str(error)
            raise
        return self._steps[key]

    def _key(self, call: Call, past: int) -> Hashable:
        slots = tuple(shelf.slots(past) for shelf in self._shelves.values())
        return call.kind(), call.batch, slots
