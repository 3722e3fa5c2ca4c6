"""Sends a call to a graph, to a program, or back to the plain model."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from qlinear import private_names
from qlinear.acceleration import eligibility
from qlinear.acceleration.caches import Growing, is_filled, is_recurrent, state_places, was_reset, window_of
from qlinear.acceleration.calls import KEPT, POSITIONS, ROTATION, Call
from qlinear.acceleration.graphs import await_graphs
from qlinear.acceleration.patches import ATTENTIONS
from qlinear.acceleration.programs import Programs
from qlinear.acceleration.prompts import Prompts, is_worth_a_graph
from qlinear.acceleration.recorder import UnrecordableError
from qlinear.acceleration.replay import Replay
from qlinear.acceleration.snapshot import changes_with_length, modules_of
from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear

UNRECORDABLE_ATTENTIONS = ATTENTIONS.keys() - {"sdpa", "eager"}  # an unknown one is refused, with a notice


class Paths:
    """For as long as the model does not change."""

    def __init__(self, model: Any, cache_keyword: str, notify: Callable[[str], None]) -> None:
        modules = [*modules_of(model)]
        if any(isinstance(one, QuantExperts) for one in modules) and not any(map(private_names.expert_gate, modules)):
            # It concerns no module now. To switch any other, each generate would walk over all the experts' layers.
            model.set_experts_implementation("eager")
        self.programs = Programs(model, cache_keyword, notify)
        self.patches, self.replay = self.programs.patches, Replay(self.programs, notify, model.device)
        self._prompts = Prompts(self.programs)
        self._is_paddable = not any(map(_mixes_tokens, modules_of(model.get_decoder())))
        self._windows = eligibility.masked_windows(model)
        self._rotaries = [one for one in model.get_decoder().children() if changes_with_length(one)]
        self._attention = private_names.attention_name(model.config.get_text_config(decoder=True))

    def run(self, model: Any, call: Call, past: int) -> Any:
        """None for a prompt that a record would not speed up: one with images, recurrent layers' loops over its
        chunks, or an attention kernel that cannot be recorded."""
        if call.length == 1 and self._can_step(call, past):
            if cause := eligibility.step_obstacle(model):
                raise UnrecordableError(cause)
            return self.replay.step(model, self._with_rotation(call, past), past)
        if call.carried or self._attention in UNRECORDABLE_ATTENTIONS or is_recurrent(call.cache):
            return None
        if call.mask is not None and call.mask.all():  # which lets the model choose causal attention without a mask
            call = call._replace(mask=None)
        call = self._with_rotation(call, past)
        # Under eager attention, a token that may see nothing gets the mean of all the values, and so of more padding.
        is_paddable = self._is_paddable and (call.mask is None or self._attention == "sdpa")
        if past == 0 and is_paddable and is_worth_a_graph(call) and not _is_recording(call.cache):
            with contextlib.suppress(UnrecordableError):  # such as for code that takes no tensor as logits_to_keep
                return self._replay_prompt(model, call)
        program, sizes = self.programs.find(model, call, Growing(call.cache, past))
        outputs = program(sizes, *call.tensors(), call.cache.layers)
        if call.settings.get(KEPT) == 1 and self._can_step(call, past + call.length):
            with contextlib.suppress(UnrecordableError):  # for the steps that will follow, while the GPU is still busy
                self.replay.move_in(call, past + call.length)
        return program.output(model, outputs, call.cache)

    def _replay_prompt(self, model: Any, call: Call) -> Any:
        prompt = self._prompts.find(model, call)
        await_graphs(call.device)
        outputs = prompt(call)
        self.replay.move_in(call, call.length)  # out of the graph's memory
        return prompt.program.output(model, outputs, call.cache)

    def _can_step(self, call: Call, past: int) -> bool:
        cache = call.cache
        if _is_recording(cache) or any(map(was_reset, cache.layers)):
            return False
        for index, window in enumerate(map(window_of, cache.layers)):
            if window and past >= window - 1 and self._windows[index : index + 1] != [window]:
                return False
        if any(map(is_filled, cache.layers)):
            return True
        # A step's mask is wider than the call's, which only attention is known not to mind.
        return call.mask is None and any(place.get(cache).ndim > 1 for place in state_places(cache))

    def _with_rotation(self, call: Call, past: int) -> Call:
        """A rotary embedding that looks at the positions on the host runs beforehand."""
        if len(self._rotaries) != 1:
            return call
        positions = call.inputs.get(POSITIONS, torch.arange(past, past + call.length, device=call.device)[None])
        angles = self._rotaries[0](torch.empty(0, device=call.device), positions)
        return call._replace(inputs=call.inputs | {POSITIONS: positions} | dict(zip(ROTATION, angles, strict=True)))


def _is_recording(cache: Any) -> bool:
    """Whether it keeps more than usual, so that an assistant's guesses can be undone."""
    return any(vars(layer).get("record_past") for layer in cache.layers)


def _mixes_tokens(module: Any) -> bool:
    """Whether a token's result depends on the others, and so on padding."""
    if isinstance(module, QuantExperts):
        return any(_mixes_tokens(grouped.layers[0]) for grouped in module.projections() if grouped)
    is_per_tensor = isinstance(module, QuantLinear) and module.scheme.activation_scope == "tensor"
    return is_per_tensor and not module.packed.layout.is_static
