"""Puts the fast paths in front of a model's own forward, which `generate` then calls as it always does."""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import DynamicCache, StoppingCriteriaList

from qlinear import private_names
from qlinear.acceleration import eligibility
from qlinear.acceleration.calls import TOKENS, Call
from qlinear.acceleration.paths import Paths
from qlinear.acceleration.recorder import UnrecordableError
from qlinear.acceleration.snapshot import Snapshot
from qlinear.acceleration.twin import RestlessError

Model = TypeVar("Model", bound=nn.Module)

LEFT_ALONE = "accelerate leaves this model as it is, since "
SETTLED_CALLS = 200  # which take about as long on the plain path as the recordings do
MOST_QUICK_CHANGES = 3  # in a row, each within that many calls of the last


def accelerate(model: Model) -> Model:
    """Makes `model.generate` fast, in place, and returns the model.

    For a transformers decoder on one GPU, quantized or not. It records the model's own code, merges layers that share
    an input, fuses what lies between them, and replays each decode step as a CUDA graph. The first calls take some
    seconds. Any other model or call runs as before, with one warning that says why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a transformers model, not {type(model).__name__}")
    base: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    if isinstance(vars(base).get("forward"), FastForward):
        return model
    if cause := eligibility.model_obstacle(base):
        warnings.warn(f"qlinear: {LEFT_ALONE}{cause}", stacklevel=2)
        return model
    forward = FastForward(base)
    vars(base).update(forward=forward, _apply=forward.convert)
    private_names.set_criteria_maker(base, forward.start_generating)
    if forward.refresh() and base.device.type == "cpu":
        forward.notify("accelerate gains nothing on a CPU; it takes effect once the model is on a GPU")
    return model


class Notifier(set[str]):
    def __call__(self, message: str) -> None:
        if message not in self:
            self.add(message)
            warnings.warn(f"qlinear: {message}", stacklevel=2)


class FastForward:
    """The model holds this, so this holds the model weakly: a cycle would leave the weights to the collector."""

    _paths: Paths | None
    _snapshot: Snapshot | None
    _quick_changes: int
    _last_cache: Callable[[], Any] | None

    def __init__(self, model: Any) -> None:
        self.__setstate__({"_model": model, "notify": Notifier()})

    @property
    def model(self) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError(
                "the accelerated model has been deleted. Keep the model itself, not only its forward or a shallow copy"
            )
        return model

    @property
    def __wrapped__(self) -> Any:
        """The plain forward. Under this name, it also lends its signature."""
        return MethodType(type(self.model).forward, self.model)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self.model
        if not (torch.compiler.is_compiling() or self._is_restless):
            with self._lock:
                if (output := self._try_fast(model, arguments, keywords)) is not None:
                    return output
        return type(model).forward(model, *arguments, **keywords)

    def refresh(self, is_step: bool = False) -> bool:
        """Starts afresh if the model has changed. Returns whether the fast paths can serve it.

        Looking over every module takes a while, so a decode step does that only if a hook was added anywhere.
        """
        model, hooks = self.model, RemovableHandle.next_id
        is_trusted = is_step and hooks == self._hooks
        has_changed = not (is_trusted or (self._snapshot and self._snapshot.is_current(model)))
        if has_changed or (self._paths is not None and self._paths.patches.have_changed()):
            self._quick_changes = self._quick_changes + 1 if self._paths and self._calls < SETTLED_CALLS else 0
            self._forget()
            if cause := eligibility.placement_obstacle(model):
                self.notify(LEFT_ALONE + cause)
            else:
                self._paths = Paths(model, self._cache_keyword, self.notify)
            self._snapshot = Snapshot(model)
        self._hooks: int = hooks
        return self._paths is not None

    def convert(self, function: Callable[[Tensor], Tensor], *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Module._apply, so that moving the model off a GPU leaves nothing of it there."""
        model, self._last_cache = self.model, None
        if function(probe := torch.empty(0, dtype=model.dtype, device=model.device)) is not probe:
            self._forget()
        return type(model)._apply(model, function, *arguments, **keywords)

    def start_generating(self, *arguments: Any, **keywords: Any) -> StoppingCriteriaList:
        """Stands in for what makes generate's criteria. They are the first to see each new token."""
        criteria = WatchedCriteria(private_names.stopping_criteria(self.model, *arguments, **keywords))
        criteria.on_tokens, self._last_cache = self._start_early, None  # the first call may look like any other step
        with self._lock:
            if self._paths is not None:
                self._paths.replay.start_generating()
        return criteria

    def _start_early(self, sequences: Tensor) -> None:
        with self._lock:
            if self._paths is not None and self._last_cache is not None:
                self._paths.replay.start_early(sequences)

    def _forget(self) -> None:
        self._paths = self._snapshot = self._last_cache = None
        self._hooks, self._is_restless, self._calls = -1, False, 0

    def _try_fast(self, model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if len(arguments) > 1 or (arguments and (TOKENS in keywords or model.main_input_name != TOKENS)):
            return self._leave("it has positional arguments")
        named = {
            self._cache_keyword if name in eligibility.CACHE_KEYWORDS else name: value
            for name, value in keywords.items()
            if value is not None
        }
        if (call := Call.of(named | dict(zip([TOKENS], arguments, strict=False)), self._cache_keyword)) is None:
            return None
        continues = call.cache is not None and self._last_cache is not None and self._last_cache() is call.cache
        self.refresh(is_step=continues and call.length == 1)
        if (paths := self._paths) is None:
            return None
        if call.cache is None:
            call = call._replace(cache=DynamicCache(config=model.config))
        self._last_cache = weakref.ref(call.cache) if isinstance(call.cache, DynamicCache) else None
        self._calls += 1
        if self._quick_changes > MOST_QUICK_CHANGES and self._calls < SETTLED_CALLS:
            return self._leave("the model keeps changing, and recording it each time would cost more than it saves")
        if cause := eligibility.cache_obstacle(model, call.cache):
            return self._leave(cause)
        past = eligibility.past_tokens(call)
        if cause := eligibility.call_obstacle(model, call, past):
            return self._leave(cause)
        recordings = paths.programs.recordings
        try:
            with _on_device(call.device), torch.inference_mode(False), torch.no_grad():
                return paths.run(model, call, past)
        except RestlessError as error:
            self._is_restless, self._paths = True, None
            return self.notify(LEFT_ALONE + str(error))
        except UnrecordableError as error:
            return self._leave(str(error))
        finally:
            if paths.programs.recordings != recordings:  # which may have merged layers
                self._snapshot, self._hooks = Snapshot(model), RemovableHandle.next_id

    def _leave(self, cause: str) -> None:
        self.notify(f"accelerate leaves a call to the plain model, since {cause}")

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self.model, "notify": self.notify}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model, self.notify = weakref.ref(state["_model"]), state["notify"]
        self._cache_keyword: Any = eligibility.cache_keyword(state["_model"])
        self._lock, self._quick_changes = threading.Lock(), 0
        self._forget()


class WatchedCriteria(StoppingCriteriaList):  # type: ignore[misc]
    on_tokens: Callable[[Tensor], None]

    def __call__(self, input_ids: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if input_ids.shape[1] < (self.max_length or input_ids.shape[1] + 1):
            self.on_tokens(input_ids)
        return super().__call__(input_ids, *arguments, **keywords)


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
