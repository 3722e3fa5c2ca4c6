"""Watches what goes into a block's layers, and what becomes of their outputs."""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qlinear.offline.streams import Stream

ADDING = {"add", "add_", "__add__", "__iadd__", "__radd__"}
PASSING = {"dropout", "to", "type_as", "float", "view", "reshape", "contiguous"}
ASKING = {"__get__", "size", "dim"}


def watching(block: nn.Module, names: Iterable[str], see: Callable[[str, Tensor, Tensor], Any]) -> ExitStack:
    """`see` gets a layer's name, input and output. What it returns replaces the output."""

    def hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Any:
        return see(name, inputs[0], y)

    hooks = ExitStack()
    for name in names:
        hooks.enter_context(block.get_submodule(name).register_forward_hook(partial(hook, name)))
    return hooks


def input_and_sums(block: nn.Module, names: Collection[str], stream: Stream) -> tuple[Tensor | None, dict[str, Tensor]]:
    """The layers' common input, and each one's output plus whatever is added to it before anything else reads it.

    That is all that the rest of the model sees of a layer, so it can make up for error in the residual stream too.
    """
    follower = _Follower(len(names))
    with watching(block, names, follower.start), suppress(_EnoughError), follower:
        stream.through(block)
    return follower.x, follower.growing | follower.finished


class _EnoughError(Exception):
    """Stops a block once nothing more is wanted of it."""


class _Follower(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self.x: Tensor | None = None
        self.growing: dict[str, Tensor] = {}
        self.finished: dict[str, Tensor] = {}

    def start(self, name: str, x: Tensor, y: Tensor) -> None:
        if name not in self.growing and name not in self.finished:
            self.x = x.clone() if self.x is None else self.x  # the block runs on, and may overwrite it
            self.growing[name] = y

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = getattr(func, "__name__", "")
        used = [
            name for name, total in self.growing.items() if kind not in ASKING and any(one is total for one in args)
        ]
        if used and kind not in ADDING | PASSING:
            self._finish(used)
            used = []
        result = func(*args, **kwargs or {})
        for name in used:
            if result.shape == self.growing[name].shape or kind in PASSING:
                self.growing[name] = result
            else:
                self._finish([name])
        return result

    def _finish(self, names: list[str]) -> None:
        self.finished |= {name: self.growing.pop(name).clone() for name in names}
        if len(self.finished) == self._count:
            raise _EnoughError
