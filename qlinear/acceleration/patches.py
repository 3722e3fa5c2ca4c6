"""Whether the code that a model's plain forward pass would run is still transformers' own.

A patch may predate the import of qlinear, so there is no original to compare with. Where a function was compiled
tells instead, since functools.wraps cannot copy that.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn
from transformers import masking_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qlinear import private_names
from qlinear.layers.linear import QuantLinear

# The implementations that the decoder's attention equals, with the names of their attention and mask functions.
ATTENTIONS = {
    "eager": ("eager_attention_forward", "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
} | {f"flash_attention_{version}": ("flash_attention_forward", "flash_attention_mask") for version in (2, 3, 4)}
HELPERS = ("transformers.masking_utils", "transformers.integrations.sdpa_attention")  # whose calls are checked too
DECORATORS = ("transformers.", "kernels.", "torch.utils._contextlib")  # the last is torch.no_grad


class Patches:
    """Searches once, and remembers where it looked, so that each decode step can afford to look there again."""

    def __init__(self, model: Any) -> None:
        self._home = type(model).__module__
        self._lookups: list[Callable[[], Any]] = []
        self._found: list[Any] = []
        self._checked: set[tuple[str, str]] = set()
        for setting in ("is_causal", "num_hidden_layers", "sliding_window"):
            self._read(getattr, model.config, setting, None)
        self.obstacle = self._attention_obstacle(model.config) or self._code_obstacle(model)

    def have_changed(self) -> bool:
        return [look_up() for look_up in self._lookups] != self._found

    def _read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._lookups.append(partial(function, *arguments))
        self._found.append(function(*arguments))
        return self._found[-1]

    def _attention_obstacle(self, config: Any) -> str | None:
        home = sys.modules[self._home]
        name = self._read(private_names.attention_name, config)
        if name not in ATTENTIONS:
            return f"its attention implementation is {name!r}, which would be passed over"
        attention = self._read(lambda: home.ALL_ATTENTION_FUNCTIONS.get(name, home.eager_attention_forward))
        mask = self._read(lambda: masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name))
        for kind, function, stock in zip(("attention", "mask"), (attention, mask), ATTENTIONS[name], strict=True):
            if patch := self._patch_in(function, stock):
                return _replaced(f"the {kind} function of {name!r}" if patch == stock else patch)
        if not inspect.isbuiltin(self._read(getattr, nn.functional, "scaled_dot_product_attention")):
            return _replaced("scaled_dot_product_attention")
        return None

    def _code_obstacle(self, model: nn.Module) -> str | None:
        methods = [(cls, "update") for cls in (DynamicCache, DynamicLayer, DynamicSlidingWindowLayer)]
        for cls in dict.fromkeys(map(type, model.modules())):
            if cls.__module__ == self._home or cls in (nn.Linear, nn.Embedding, QuantLinear):
                methods.append((cls, "forward"))
                if not _origin(self._read(getattr, cls, "__call__")).startswith(("torch.nn.", "transformers.")):
                    return _replaced(f"{cls.__name__}.__call__")
            else:  # an activation, which the decoder calls whatever it is
                self._read(getattr, cls, "forward")
        for cls, name in methods:
            owner = next(base for base in cls.__mro__ if name in vars(base))
            if patch := self._patch_in(self._read(getattr, cls, name), f"{owner.__name__}.{name}", owner.__module__):
                return _replaced(patch)
        return None

    def _patch_in(self, function: Any, name: str, home: str | None = None) -> str | None:
        """`name` if the function is not the stock one of that name, or else the name of a patch that it calls."""
        if isinstance(function, nn.Module):  # with `kernels` installed, a function that a hub kernel can replace
            is_changed = self._read(vars(function).get, "forward") or self._read(len, function._forward_hooks)
            wrapper = type(function).forward
            if is_changed or not _origin(wrapper).startswith("kernels."):
                return name
            held = inspect.getclosurevars(wrapper).nonlocals.values()
            function = next((one for one in held if isinstance(one, FunctionType)), None)
        while hasattr(function, "__wrapped__") and _is_stock_wrapper(function):
            function = function.__wrapped__
        origin = _origin(function)
        is_shared = origin.startswith(("transformers.", "torch.")) and not origin.startswith("transformers.models.")
        is_at_home = origin == home if home else origin == self._home or is_shared
        if not is_at_home or function.__qualname__ != name:
            return name
        return self._patch_called_by(function) if origin in (self._home, *HELPERS) else None

    def _patch_called_by(self, function: FunctionType) -> str | None:
        scope = function.__globals__
        for name in function.__code__.co_names:
            if callable(scope.get(name)) and not isinstance(scope[name], type) and name.islower():
                if (scope["__name__"], name) in self._checked:
                    continue
                self._checked.add((scope["__name__"], name))
                if patch := self._patch_in(self._read(scope.get, name), name):
                    return patch
        return None


def _origin(function: Any) -> str:
    """The module whose file holds the function's code, if there is one."""
    if isinstance(function, FunctionType) and function.__code__.co_filename == function.__globals__.get("__file__"):
        return str(function.__globals__["__name__"])
    return ""


def _is_stock_wrapper(function: Any) -> bool:
    return hasattr(function, "cache_info") or _origin(function).startswith(DECORATORS)


def _replaced(name: str) -> str:
    return f"{name} has been replaced, and would be passed over"
