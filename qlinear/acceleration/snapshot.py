"""Tells whether anything in a model has changed that a record may have built in."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from qlinear import private_names
from qlinear.layers.experts import QuantExperts

LIVE_FIELDS = ("rope_deltas",)  # attributes of a base model which each prompt sets anew, and which its output shows
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


class Snapshot:
    """It keeps every object that it saw, and compares them by identity, which needs no Python for each module."""

    def __init__(self, model: nn.Module) -> None:
        modules = [one for one in modules_of(model) if not changes_with_length(one)]
        experts = [one for one in modules if isinstance(one, QuantExperts)]
        # The model's own attributes include the holder of this snapshot, so they are not kept as they are.
        self._picky = [one for one in modules[1:] if any(map(vars(one).__contains__, LIVE_FIELDS))]
        whole = {*modules[1:]}.difference(self._picky, experts)
        kernels = [kernel for one in modules for kernel in private_names.hub_kernels(one)]
        self._dicts: list[Any] = [*map(vars, whole), *map(vars, kernels)]
        self._dicts += [vars(one)[name] for one in modules for name in _MEMBERS]
        self._dicts += [vars(one)[name] for one in modules[1:] for name in _HOOKS]
        settings = [value for one in whole for name, value in vars(one).items() if name not in _BOOKKEEPING]
        self._dicts += [value for value in settings if isinstance(value, dict)]  # such as an adapter's scaling
        self._collections = [value for value in settings if isinstance(value, list | set)]
        self._experts = experts
        self._objects = self._objects_in(model)
        self._tensors = [one for one in self._objects if isinstance(one, Tensor)]
        self._versioned = [one for one in self._tensors if not one.is_inference()]
        self._numbers = self._numbers_now()

    def is_current(self, model: nn.Module) -> bool:
        objects = self._objects_in(model)
        others = itertools.compress(
            zip(objects, self._objects, strict=False), map(operator.is_not, objects, self._objects)
        )
        is_same = len(objects) == len(self._objects) and all(_are_equal_settings(*pair) for pair in others)
        return is_same and self._numbers_now() == self._numbers

    def _objects_in(self, model: nn.Module) -> list[Any]:
        objects = [*itertools.chain(*map(dict.values, self._dicts), *self._collections)]
        for one in (model, *self._picky):
            objects += [
                value for name, value in vars(one).items() if name[0] != "_" and _is_read(name, value, one is model)
            ]
        for block in self._experts:
            objects += (*block.projections(), block.recipe, vars(block).get("forward"))
        return objects

    def _numbers_now(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(operator.attrgetter("_version"), self._versioned)]


def _are_equal_settings(one: Any, other: Any) -> bool:
    if type(one) is type(other) is tuple:
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return type(one) is type(other) and isinstance(one, int | float | str) and one == other


def _is_read(name: str, value: Any, is_root: bool) -> bool:
    """Of the model's own, a record takes no function: `generate` and its wrappers hang theirs there."""
    return name not in LIVE_FIELDS and not (is_root and (callable(value) or name == "generation_config"))


def changes_with_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding that looks at the positions on the host. Such a one is never recorded."""
    kind = vars(module).get("rope_type")
    return isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    """Without the layers of experts, which may be tens of thousands. Their block follows each change to them."""
    pending: list[Any] = [model]
    while pending:
        yield (module := pending.pop())
        if not isinstance(module, QuantExperts):
            pending += (child for child in module._modules.values() if child is not None)
