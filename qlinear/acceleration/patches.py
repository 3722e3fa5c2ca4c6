"""Whether a module's code is still its library's own, and whether any that was looked at has changed since.

A record holds only what code did to tensors. Anyone else's might also count its calls, or read a setting that changes.
A patch may predate the import of qlinear, so there is no original to compare with. Where a function was compiled
tells instead, since functools.wraps cannot copy that.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, cache_utils, masking_utils, modeling_utils

from qlinear import private_names

# The implementations that a step's attention equals, with the names of their attention and mask functions.
ATTENTIONS = {
    "eager": (None, "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
} | {f"flash_attention_{version}": ("flash_attention_forward", "flash_attention_mask") for version in (2, 3, 4)}
LIBRARIES = ("torch", "transformers", "transformers_modules", "kernels", "peft", "qlinear")  # the third: remote code
HELPERS = ("transformers.masking_utils", "transformers.integrations.sdpa_attention")  # whose calls are checked too
CACHE_METHODS = [(cls, "update") for cls in (cache_utils.DynamicCache, cache_utils.DynamicLayer)] + [
    (cache_utils.DynamicSlidingWindowLayer, "update")
]


class Patches:
    """Searches once, and remembers where it looked, so that each decode step can afford to look there again."""

    def __init__(self, model: Any) -> None:
        self._libraries = {*LIBRARIES, _package(type(model).__module__)}
        self._lookups: list[Callable[[], Any]] = []
        self._found: list[Any] = []
        self._checked: dict[Any, str | None] = {}
        self._configs: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._watch(model.config)
        self._shared_obstacle = self._attention_obstacle(model.config.get_text_config(decoder=True)) or next(
            filter(None, (self._method_obstacle(*method) for method in CACHE_METHODS)), None
        )

    def have_changed(self) -> bool:
        return [look_up() for look_up in self._lookups] != self._found or any(
            _settings(config) != settings for config, settings in self._configs.values()
        )

    def obstacle_in(self, module: nn.Module, name: str) -> str | None:
        """The model itself has no name. Its own hooks and forward run before the fast paths."""
        for value in vars(module).values():
            if isinstance(value, PreTrainedConfig):
                self._watch(value)
        if not name:
            return self._shared_obstacle or self._class_obstacle(type(module))
        if _package(type(module).__module__) not in self._libraries:
            return f"{name} is a {type(module).__module__}.{type(module).__name__}, whose code might do anything"
        if any("forward" in vars(one) for one in (module, *private_names.hub_kernels(module))):
            return f"{name} has a forward of its own, as hub kernels and offloading add"
        if not all(map(_records_outputs, (*module._forward_hooks.values(), *module._forward_pre_hooks.values()))):
            return f"{name} has a hook, as offloading and sharding add; keep the model whole, on one GPU"
        return self._class_obstacle(type(module))

    def _read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._lookups.append(partial(function, *arguments))
        self._found.append(function(*arguments))
        return self._found[-1]

    def _watch(self, config: Any) -> None:
        if id(config) not in self._configs:
            settings = _settings(config)
            copies = {key: copy.deepcopy(one) for key, one in settings.items() if isinstance(one, list | dict)}
            self._configs[id(config)] = config, settings | copies

    def _attention_obstacle(self, config: Any) -> str | None:
        self._watch(config)
        if (name := private_names.attention_name(config)) not in ATTENTIONS:
            return f"its attention implementation is {name!r}, which would be passed over"
        interfaces = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        for kind, interface, stock in zip(("attention", "mask"), interfaces, ATTENTIONS[name], strict=True):
            function = self._read(interface.get, name)
            if getattr(function, "__name__", None) != stock or (function and self._patch_in(function, stock)):
                return _replaced(f"the {kind} function of {name!r}")
        if not inspect.isbuiltin(self._read(getattr, nn.functional, "scaled_dot_product_attention")):
            return _replaced("scaled_dot_product_attention")
        return None

    def _class_obstacle(self, cls: type) -> str | None:
        if cls not in self._checked:
            self._checked[cls] = self._method_obstacle(cls, "forward") or self._method_obstacle(cls, "__call__")
        return self._checked[cls]

    def _method_obstacle(self, cls: type, name: str) -> str | None:
        patch = self._patch_in(self._read(getattr, cls, name), f"{cls.__name__}.{name}", cls)
        return patch and _replaced(patch)

    def _patch_in(self, function: Any, name: Any, cls: type | None = None) -> str | None:
        """`name` if the function is foreign, or else the name of a foreign one that it calls."""
        if isinstance(function, nn.Module):  # with `kernels` installed, so is a function that a hub kernel can replace
            if self._read(vars(function).get, "forward") or self._read(len, function._forward_hooks):
                return name  # type: ignore[no-any-return]
            if (
                _package(getattr(type(function).forward, "__globals__", {}).get("__name__", "")) != "kernels"
            ):  # an activation
                return self._class_obstacle(type(function)) and name  # type: ignore[no-any-return]
            held = inspect.getclosurevars(type(function).forward).nonlocals.values()
            function = next((one for one in held if isinstance(one, FunctionType)), None)
        while hasattr(function, "__wrapped__") and (hasattr(function, "cache_info") or self._is_stock(function)):
            function = function.__wrapped__
        if inspect.isbuiltin(function):
            return None
        if not self._is_stock(function):
            return name  # type: ignore[no-any-return]
        origin = function.__globals__["__name__"]
        is_model_code = origin.startswith("transformers.models.") or _package(origin) not in ("torch", "transformers")
        return self._patch_called_by(function, cls) if is_model_code or origin in HELPERS else None

    def _patch_called_by(self, function: FunctionType, cls: type | None) -> str | None:
        scope = function.__globals__
        for name in function.__code__.co_names:
            if name == "ALL_ATTENTION_FUNCTIONS" and name in scope:
                if self._read(_is_shared_interface, scope, name) is False:
                    return f"the attention function in {scope['__name__']}"
                continue
            is_method = cls is not None and inspect.isfunction(inspect.getattr_static(cls, name, None))
            key = (cls, name) if is_method else (scope["__name__"], name)
            found = getattr(cls, name) if is_method else scope.get(name)
            if callable(found) and not isinstance(found, type) and name.islower():
                if key not in self._checked:
                    self._checked[key] = None
                    found = self._read(getattr, cls, name) if is_method else self._read(scope.get, name)
                    self._checked[key] = self._patch_in(found, name, cls if is_method else None)
                if self._checked[key]:
                    return self._checked[key]
        return None

    def _is_stock(self, function: Any) -> bool:
        if not isinstance(function, FunctionType) or function.__code__.co_filename != function.__globals__.get(
            "__file__"
        ):
            return False
        package = _package(function.__globals__["__name__"])
        return package in self._libraries or package in sys.stdlib_module_names


def _is_shared_interface(scope: dict[str, Any], name: str) -> bool:
    return scope[name] is modeling_utils.ALL_ATTENTION_FUNCTIONS


def _settings(config: Any) -> dict[str, Any]:
    """A config within it counts only by its identity. Whichever module reads that one has it watched."""
    settings = private_names.settings_of(config)
    return settings | {key: id(settings[key]) for key in config.sub_configs if key in settings}


def _records_outputs(hook: Any) -> bool:
    """transformers leaves these behind once hidden states were asked for. They do nothing in other calls."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def _package(module: str) -> str:
    return module.partition(".")[0]


def _replaced(name: str) -> str:
    return f"{name} has been replaced, and would be passed over"
