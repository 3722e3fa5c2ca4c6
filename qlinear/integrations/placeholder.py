"""Holds a quantized layer's place while transformers loads the float tensors and lays out the devices."""

from collections.abc import Callable

import torch
from torch import nn

from qlinear.layer import QuantLinear

ROOM = "qlinear_room"


class Placeholder(nn.Module):
    """Its one-element parameter counts for the whole layer's size, and lands on the layer's device."""

    def __init__(self, size: int, make: Callable[[torch.device], QuantLinear]) -> None:
        super().__init__()
        self.size, self.make = size, make
        self.register_parameter(ROOM, nn.Parameter(torch.empty(1, device="meta"), requires_grad=False))
        self.clear("weight")
        self.clear("bias")

    def clear(self, role: str) -> None:
        """Leaves something under that name, since some parents initialize their children's weights."""
        stand_in = torch.empty(1, 1, device="meta")
        stand_in._is_hf_initialized = True  # type: ignore[attr-defined]
        setattr(self, role, stand_in)

    def fill(self) -> QuantLinear:
        hook, room = getattr(self, "_hf_hook", None), getattr(self, ROOM)
        layer = self.make(torch.device("cpu") if room.is_meta else room.device).eval()
        if hook is not None:
            from accelerate.hooks import AlignDevicesHook, add_hook_to_module

            # A new hook, since the placeholder's would look up offloaded tensors under the checkpoint's names.
            hook = AlignDevicesHook(hook.execution_device, offload=room.is_meta, offload_buffers=True)
            add_hook_to_module(layer, hook)
        return layer
