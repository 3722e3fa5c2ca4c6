"""What the FP4 formats share: two codes to a byte along K, with the even column low, and a byte for each scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from qlinear import fp4
from qlinear.formats.base import CPU, ONE_NUMBER, Recipe, StoredModule, UnfitError
from qlinear.formats.tensors import FLOATS
from qlinear.notices import Notices
from qlinear.number_types import FP4_GROUPS, Number
from qlinear.plain import PlainLayer
from qlinear.scheme import count_of
from qlinear.weight import QuantizedWeight

FP4_INPUTS_NOTICE = (
    "the checkpoint asks for FP4 activations, but these layers run with 16-bit ones, which are more accurate. So their "
    "results differ from those of FP4 tensor cores"
)
SCALE_DTYPES = {Number.MXFP4: ("U8", "F8_E8M0"), Number.NVFP4: ("F8_E4M3",)}


class Fp4Tensors(NamedTuple):
    """A format's suffixes."""

    codes: str
    scales: str
    global_scale: str = ""
    input_scale: str = ""
    divides: bool = False  # by both of those
    has_group_axis: bool = False  # whether codes are [N, groups, bytes]

    def prepare(self, module: StoredModule, kind: Number, fp4_inputs: bool, notices: Notices) -> Recipe:
        n, k, size, why = module.n, module.k, FP4_GROUPS[kind], f"{kind} weights"
        groups, has_global = count_of(k, size), kind is Number.NVFP4
        module.claim(
            self.codes, ["U8"], (n, groups, size // 2) if self.has_group_axis else (n, count_of(k, 2)), why=why
        )
        module.claim(self.scales, SCALE_DTYPES[kind], (n, groups), why=why)
        if has_global:
            module.claim(self.global_scale, FLOATS, *ONE_NUMBER, why=why)
        if has_global and fp4_inputs:
            module.claim(self.input_scale, FLOATS, *ONE_NUMBER, why="NVFP4 activations")
        if fp4_inputs:
            notices.add(FP4_INPUTS_NOTICE, module.name)

        def read(device: torch.device) -> PlainLayer:
            pairs, sign = module.read(self.codes, device).flatten(1), -1 if self.divides else 1
            values = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)[:, :k]
            with module.blame(self.scales):
                scales = fp4.checked_scales(module.read(self.scales, device), kind)
            global_scale, kept = None, torch.ones(1, 1, dtype=torch.float32, device=device) if fp4_inputs else None
            if has_global:
                with module.blame(self.global_scale):
                    global_scale = sign * fp4.checked_global_scale(module.read(self.global_scale, CPU), name="it").to(
                        device
                    )
            if has_global and fp4_inputs:  # unchecked, since tools leave anything there for an expert without tokens
                kept = module.read(self.input_scale, device).float().reshape(1, 1).copysign(sign)
            return PlainLayer(kind, QuantizedWeight(values, scales, None, None, size, 1, global_scale, kept))

        return module.recipe(kind, self.codes, read)

    def write(self, layer: PlainLayer) -> dict[str, Tensor]:
        weight, size = layer.weight, FP4_GROUPS[layer.kind]
        if (k := weight.values.shape[1]) % size:
            raise UnfitError(f"groups of {size}, which do not divide its {k} columns")
        pairs = weight.values[:, 0::2] | weight.values[:, 1::2] << 4
        tensors = {
            self.codes: pairs.unflatten(1, (-1, size // 2)) if self.has_group_axis else pairs,
            self.scales: weight.scales.view(torch.uint8) if layer.kind is Number.MXFP4 else weight.scales,
        }
        for suffix, scale in ((self.global_scale, weight.global_scale), (self.input_scale, weight.fp4_input_scale)):
            if scale is not None and layer.kind is Number.NVFP4:
                if (stored := fp4.stored_as(scale, self.divides)) is None:
                    verb = "multiplies" if self.divides else "divides"
                    raise UnfitError(
                        f"a global scale that {verb}, and whose reciprocal would round; or one for each row"
                    )
                tensors[suffix] = stored if self.divides else stored[0]
        return tensors
