"""Reads one quantized layer from a checkpoint, and packs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.activations import activations_of
from qlinear.formats.base import Layer, Recipe, StoredModule
from qlinear.kernels.layout import unpack
from qlinear.kernels.packed import PackedLayer
from qlinear.notices import Notices
from qlinear.number_types import Number
from qlinear.plain import PlainLayer, activation_obstacle
from qlinear.scheme import Scheme


def applies_to(scheme: Scheme, kind: Number) -> bool:
    """Whether the scheme can lend its activations to weights of this kind. w8a16 stands for any 8-bit weights."""
    return scheme.weights is kind or (scheme.weights, scheme.activations, kind.bits) == (Number.INT8, None, 8)


class LayerSource(NamedTuple):
    stored: StoredModule
    recipe: Recipe
    has_bias: bool

    def load(self, device: torch.device, notices: Notices, scheme: Scheme | None = None) -> PackedLayer:
        """`scheme` replaces the stored choice of activations. The weights never change."""
        layer = self.recipe.read(device)
        if isinstance(layer, PackedLayer) and scheme is None:
            return layer
        with self.stored.blame(self.recipe.codes):
            return PackedLayer.from_plain(self.runnable(layer, notices, scheme))

    def floats(self, device: torch.device) -> Tensor:
        """The float32 [N, K] weight, checked as loading checks it."""
        return unpack(self.load(device, Notices()).packed).dequantize()

    def load_bias(self, device: torch.device) -> Tensor | None:
        return self.stored.read_floats("bias", device) if self.has_bias else None

    def runnable(self, stored: Layer, notices: Notices, scheme: Scheme | None) -> PlainLayer:
        layer = stored.to_plain() if scheme is None else self._with_activations_of(scheme, stored.to_plain(), notices)
        if obstacle := activation_obstacle(layer):
            notice = f"no kernel takes {obstacle}, so these layers run, and are saved, with 16-bit activations"
            notices.add(notice, self.stored.name)
            return layer._replace(activations=None)
        return layer

    def _with_activations_of(self, scheme: Scheme, layer: PlainLayer, notices: Notices) -> PlainLayer:
        if not applies_to(scheme, layer.kind):
            notices.add(f"{scheme.name} does not apply to {layer.kind} weights, which run as stored", self.stored.name)
            return layer
        stored = layer.activations
        static = stored.static if stored else None
        # Of the presets, only fp8-tensor and the int8 ones may be static. A zero point for each token is dynamic.
        may_be_static = scheme.symmetric_activations and (
            scheme.activations is Number.INT8 or scheme.activation_scope == "tensor"
        )
        if stored and static and not (may_be_static and stored.kind == scheme.activations):
            option = "" if scheme.symmetric_activations else " with symmetric_activations=False"
            notices.add(f"{scheme.name}{option} does not use the stored activation scales", self.stored.name)
            static = None
        return layer._replace(activations=activations_of(scheme, static))
