"""Holds a quantized layer's place while transformers loads the float tensors and lays out the devices."""

from collections.abc import Callable

import torch
from torch import nn

from qlinear import private_names
from qlinear.layers.dispatch import hook_like, hook_of

ROOM = "qlinear_room"


class Placeholder(nn.Module):
    """Its one-element parameter counts for the whole layer's size, and lands on the layer's device."""

    def __init__(self, size: int, make: Callable[[torch.device], nn.Module]) -> None:
        super().__init__()
        self.size, self.make = size, make
        self.register_parameter(ROOM, nn.Parameter(torch.empty(1, device="meta"), requires_grad=False))
        leave_stand_in(self, "weight")
        leave_stand_in(self, "bias")

    def fill(self) -> nn.Module:
        room = getattr(self, ROOM)
        layer = self.make(torch.device("cpu") if room.is_meta else room.device).eval()
        if hook := hook_of(self):
            hook_like(layer, hook, offload=room.is_meta)
        return layer


def leave_stand_in(module: nn.Module, role: str) -> None:
    """Leaves something under the name of a parameter, since some parents initialize their children's."""
    stand_in = torch.empty(1, 1, device="meta")
    private_names.mark_initialized(stand_in)
    setattr(module, role, stand_in)
