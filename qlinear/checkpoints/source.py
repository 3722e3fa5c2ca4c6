"""Reads one quantized layer from a checkpoint, and packs it."""

from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.activations import StaticRange
from qlinear.checkpoints.packed import PackedLayer, packable
from qlinear.formats.base import Recipe, StoredModule
from qlinear.notices import Notices
from qlinear.plain import PlainLayer, activation_obstacle, activations_of
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight


def applies_to(scheme: Scheme, kind: str) -> bool:
    """Whether the scheme can lend its activations to weights of this kind. w8a16 stands for any 8-bit weights."""
    return scheme.weights == kind or (scheme.weights, scheme.activations, kind) == ("int8", None, "e4m3")


class LayerSource(NamedTuple):
    stored: StoredModule
    recipe: Recipe
    has_bias: bool

    def load(self, device: torch.device, notices: Notices, scheme: Scheme | None = None) -> PackedLayer:
        """`scheme` replaces the stored choice of activations. The weights never change."""
        layer = self.recipe.read(device)
        if isinstance(layer, PackedLayer) and scheme is None:
            return layer
        layer = self._runnable(layer, notices, scheme)
        with self.stored.blame(self.recipe.codes):
            return PackedLayer.from_plain(layer)

    def load_unpacked(
        self, device: torch.device, notices: Notices, scheme: Scheme | None = None
    ) -> tuple[QuantizedWeight, Scheme, StaticRange | None]:
        """As `load`, for a caller that packs only a part."""
        layer = self._runnable(self.recipe.read(device), notices, scheme)
        with self.stored.blame(self.recipe.codes):
            return packable(layer)

    def load_bias(self, device: torch.device) -> Tensor | None:
        return self.stored.read_floats("bias", device) if self.has_bias else None

    def _runnable(self, layer: PlainLayer | PackedLayer, notices: Notices, scheme: Scheme | None) -> PlainLayer:
        if isinstance(layer, PackedLayer):
            layer = layer.to_plain()
        if scheme is not None:
            layer = self._with_activations_of(scheme, layer, notices)
        if obstacle := activation_obstacle(layer):
            notices.add(
                f"no kernel takes {obstacle}, so these layers run, and are saved, with 16-bit activations",
                self.stored.name,
            )
            layer = layer._replace(activations=None)
        return layer

    def _with_activations_of(self, scheme: Scheme, layer: PlainLayer, notices: Notices) -> PlainLayer:
        if not applies_to(scheme, layer.kind):
            notices.add(f"{scheme.name} does not apply to {layer.kind} weights, which run as stored", self.stored.name)
            return layer
        stored = layer.activations
        static = stored.static if stored else None
        # Of the presets, only fp8-tensor and the int8 ones may be static. A zero point for each token is dynamic.
        may_be_static = scheme.symmetric_activations and (
            scheme.activations == "int8" or scheme.activation_scope == "tensor"
        )
        if stored and static and not (may_be_static and stored.kind == scheme.activations):
            option = "" if scheme.symmetric_activations else " with symmetric_activations=False"
            notices.add(f"{scheme.name}{option} does not use the stored activation scales", self.stored.name)
            static = None
        return layer._replace(activations=activations_of(scheme, static))
