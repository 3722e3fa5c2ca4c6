"""Works beside the hooks that the accelerate package gives a model that is spread over devices or offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def hook_of(module: nn.Module) -> Any:
    """The hook that places the module's weights, unless it has other kinds too."""
    hook = getattr(module, "_hf_hook", None)
    chain = getattr(hook, "hooks", [hook])
    if all(type(one).__name__ == "AlignDevicesHook" for one in chain):
        return max(chain, key=lambda one: one.offload)
    return None


def is_offloaded(module: nn.Module) -> bool:
    return bool(hook_of(module)) and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))


def unhooked_forward(module: nn.Module) -> Any:
    return module._old_forward if hook_of(module) else module.forward


@contextmanager
def weights_present(module: nn.Module) -> Iterator[None]:
    if (hook := hook_of(module)) is None:
        yield
        return
    hook.pre_forward(module)
    try:
        yield
    finally:
        hook.post_forward(module, None)


def hook_like(layer: nn.Module, hook: Any, offload: bool) -> None:
    """Gives the layer a hook of its own, since `hook` would look up offloaded tensors under the float layer's names."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    own = AlignDevicesHook(hook.execution_device, offload=offload, offload_buffers=True)
    add_hook_to_module(layer.cpu() if offload else layer, own)
