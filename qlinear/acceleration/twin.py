"""A shallow copy of a model, on which its code is recorded. So nothing of the model changes, even for a moment."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from qlinear import private_names
from qlinear.acceleration.attention import step_implementation
from qlinear.acceleration.patches import Patches
from qlinear.acceleration.recorder import UnrecordableError, active
from qlinear.acceleration.snapshot import changes_with_length
from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear

LAYERS = (QuantLinear, nn.Linear)  # which are recorded as one call each


class RestlessError(UnrecordableError):
    """The model changes as it runs, so that each plain call would undo all records, and all failures too."""


class Twin:
    """A module that cannot be recorded says so when it is called, so that one which never runs does no harm."""

    def __init__(self, model: Any, patches: Patches, is_step: bool, rotate: Callable[..., Any]) -> None:
        """`rotate` stands in for a rotary embedding that `changes_with_length`."""
        self._patches, self._rotate, self._is_step = patches, rotate, is_step
        self._has_own_attention = is_step and private_names.takes_any_attention(model)
        self._copies: dict[int, Any] = {}
        self._modules: dict[str, nn.Module] = {}
        self.model = self._module(model, "")
        self._before = {name: [*_contents(module)] for name, module in self._modules.items()}

    def require_unchanged(self) -> None:
        for name, module in self._modules.items():
            after = [*_contents(module)]
            if [*map(id, after)] != [*map(id, self._before[name])]:
                raise RestlessError(f"{name or 'it'} changes its own attributes as it runs")

    def _module(self, module: Any, name: str) -> Any:
        if module is None or id(module) in self._copies:
            return module and self._copies[id(module)]
        twin = self._modules[name] = self._copies[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update({key: self._attribute(value) for key, value in vars(module).items()})
        own["_forward_hooks"].clear()
        own["_forward_pre_hooks"].clear()
        if cause := self._patches.obstacle_in(module, name):
            if not name:
                raise UnrecordableError(cause)
            own["forward"] = functools.partial(_refuse, cause)
        elif type(module) in LAYERS:
            own["forward"] = functools.partial(_multiply, module)
        elif type(module) is QuantExperts:  # which watches its own layers
            own["forward"] = module.forward
            return twin
        elif changes_with_length(module):
            own["forward"] = self._rotate
        for key, child in module._modules.items():
            twin._modules[key] = self._module(child, f"{name}.{key}".lstrip("."))
        return twin

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return self._config(value)
        return dict(value) if isinstance(value, dict) else copy.copy(value) if isinstance(value, list | set) else value

    def _config(self, config: Any) -> Any:
        if id(config) not in self._copies:
            twin = self._copies[id(config)] = copy.copy(config)
            vars(twin).update({k: self._config(v) for k, v in vars(config).items() if isinstance(v, PreTrainedConfig)})
            if self._is_step:  # float experts get the implementation that never waits for the routing
                plain = private_names.attention_name(config)
                attention = step_implementation(plain) if self._has_own_attention else plain
                private_names.set_implementations(twin, attention, experts="batched_mm")
        return self._copies[id(config)]


def _contents(module: nn.Module) -> Iterator[Any]:
    for value in vars(module).values():
        yield value
        if isinstance(value, dict | list):
            yield from value.values() if isinstance(value, dict) else value


def _multiply(layer: Any, x: Tensor) -> Tensor:
    recorder = active.get()
    return recorder.call(layer, (x,), recorder.fake(x, (*x.shape[:-1], layer.out_features)))  # type: ignore[no-any-return]


def _refuse(cause: str, *_: Any, **__: Any) -> None:
    raise UnrecordableError(cause)
