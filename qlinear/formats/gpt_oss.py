"""gpt-oss's own format, in which only the experts are quantized, to MXFP4. Its files hold them in stacks."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from qlinear.formats.base import Reader, Recipe, Stacks, StoredModule, UnfitError, Writer
from qlinear.formats.fp4 import Fp4Tensors
from qlinear.formats.settings import Settings
from qlinear.number_types import Number
from qlinear.plain import PlainLayer
from qlinear.scheme import Scheme, load_scheme

TENSORS = Fp4Tensors("blocks", "scales", has_group_axis=True)
SINGLE_EXPERT = re.compile(r"(?<=\bexperts)\.[0-9]+\.\w+$")


class GptOssReader(Reader):
    name = "mxfp4"
    markers = (TENSORS.codes, TENSORS.scales)
    stacks = Stacks({"_blocks": TENSORS.codes, "_scales": TENSORS.scales, "_bias": "bias"}, order="outputs first")

    def __init__(self, settings: Settings) -> None:
        """Its config only lists the layers that stay float."""

    def described_scheme(self, layer: str) -> Scheme | None:
        return load_scheme("mxfp4") if SINGLE_EXPERT.search(layer) else None

    def prepare(self, module: StoredModule) -> Recipe:
        return TENSORS.prepare(module, Number.MXFP4, fp4_inputs=False, notices=self.notices)


class GptOssWriter(Writer):
    """Gives single experts, which hf/gpt_oss.py stacks."""

    name = "mxfp4"

    def tensors(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        if layer.kind is not Number.MXFP4 or layer.weight.fp4_input_scale is not None:
            raise UnfitError("other than MXFP4 weights and 16-bit activations")
        return TENSORS.write(layer)

    def settings(self, float_layers: list[str], aliases: Mapping[str, list[str]]) -> dict[str, Any]:
        names = (
            SINGLE_EXPERT.sub("", name) if SINGLE_EXPERT.search(name) else re.sub(r"\.[0-9]+\.", ".*.", name)
            for name in float_layers
        )
        return {"quant_method": "mxfp4", "modules_to_not_convert": list(dict.fromkeys(names))}
