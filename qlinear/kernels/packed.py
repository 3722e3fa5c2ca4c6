"""A packed weight together with its scheme: all that a layer needs, and the way to and from a plain one."""

from typing import NamedTuple

from qlinear.kernels.layout import PackedWeight, pack, unpack
from qlinear.plain import PlainLayer, packable
from qlinear.scheme import Scheme


class PackedLayer(NamedTuple):
    packed: PackedWeight
    scheme: Scheme

    @classmethod
    def from_plain(cls, layer: PlainLayer) -> "PackedLayer":
        weight, scheme, static = packable(layer)
        return cls(pack(weight, scheme, static), scheme)

    def to_plain(self) -> PlainLayer:
        return PlainLayer.from_scheme(unpack(self.packed), self.scheme, self.packed.static_range())
