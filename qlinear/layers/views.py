"""Layers whose tensors are views of a joined one: how they are saved, and how their owner learns of a change."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def leave_view(layer: nn.Module, name: str, view: Tensor) -> None:
    if isinstance(part := getattr(layer, name), nn.Parameter) and not part.is_inference():
        part.data = view  # an optimizer may hold this very object
    else:
        setattr(layer, name, nn.Parameter(view, requires_grad=False) if isinstance(part, nn.Parameter) else view)
    if _show_as_separate not in layer._state_dict_hooks.values():
        layer.register_state_dict_post_hook(_show_as_separate)  # type: ignore[no-untyped-call]


def _show_as_separate(layer: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    """accelerate takes tensors with one storage for tied ones, and saves only the first. Copies would double the
    memory whenever something, such as PEFT, so much as lists the model's tensors."""
    for name, own in (*layer._parameters.items(), *layer._buffers.items()):
        tensor = state.get(prefix + name)
        if tensor is None or tensor is own or tensor.is_meta or tensor.nbytes == tensor.untyped_storage().nbytes():
            continue
        if tensor.is_contiguous():
            state[prefix + name] = tensor.new_empty(0).set_(_own_bytes(tensor), 0, tensor.shape, tensor.stride())
        else:
            state[prefix + name] = tensor.as_subclass(_Strided)


def _own_bytes(tensor: Tensor) -> Any:
    start = tensor.storage_offset() * tensor.element_size()
    return Tensor.untyped_storage(tensor)[start : start + tensor.nbytes]


class _Strided(Tensor):
    """An ordinary view, except that Python code which asks for its storage's address and size gets its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    untyped_storage = _own_bytes

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def watch(module: nn.Module, on_change: Callable[[], None]) -> None:
    """Calls the method, for as long as its object lives, once a tensor, a child or a forward hook of the module has
    been replaced, added or removed. Libraries write to these dicts directly, so no attribute would show it."""
    for name in ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"):
        members = vars(module)[name]
        if not isinstance(members, _Watched):
            if members and name.endswith("hooks"):  # whose handles know this very dict
                continue
            members = vars(module)[name] = _Watched(members)
        members.on_change = weakref.WeakMethod(on_change)


class _Watched(OrderedDict[Any, Any]):
    on_change: Callable[[], Any] = staticmethod(lambda: None)

    def __setitem__(self, key: Any, value: Any) -> None:
        if (key not in self or self[key] is not value) and (notify := self.on_change()):
            notify()
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        if notify := self.on_change():
            notify()
        super().__delitem__(key)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())
