"""The configs of GPTQ, AWQ and auto-round. They share most keys, over tensors in GPTQ's layout or in AWQ's."""

from typing import ClassVar

from qlinear.formats.awq import prepare_awq
from qlinear.formats.base import Reader, Recipe, StoredModule, is_usually_float
from qlinear.formats.gptq import Grouping, Overrides, prepare_gptq
from qlinear.formats.layouts import AWQ, V1, V2, layout_among
from qlinear.formats.settings import Settings
from qlinear.number_types import Number
from qlinear.plain import scheme_for
from qlinear.scheme import ALL, Scheme


class GptqReader(Reader):
    name = "GPTQ"
    markers: ClassVar[tuple[str, ...]] = ("qweight", "qzeros", "scales", "g_idx")
    layouts: ClassVar[tuple[str, ...]] = (V1, V2)

    def __init__(self, settings: Settings) -> None:
        self._layout = layout_among(settings, *self.layouts)
        self._default = self._usual(settings)
        self._overrides = Overrides(settings, self._default)

    def _usual(self, settings: Settings) -> Grouping:
        return Grouping(settings.get("bits", int), ALL).overridden(settings)

    def described_scheme(self, layer: str) -> Scheme | None:
        bits, group_size, symmetric, _ = self._default
        return None if is_usually_float(layer) else scheme_for(Number(f"int{bits}"), None, group_size, 1, symmetric)

    def prepare(self, module: StoredModule) -> Recipe:
        candidates = self._overrides.candidates(module)
        if self._layout == AWQ:
            return prepare_awq(module, candidates)
        return prepare_gptq(module, candidates, v1=self._layout == V1)


class AwqReader(GptqReader):
    name, markers, layouts = "AWQ", ("qweight", "qzeros", "scales"), (AWQ,)

    def _usual(self, settings: Settings) -> Grouping:
        if settings.get("backend", str, "").lower() == "llm-awq":
            raise settings.refusal("backend", 'that is another AWQ layout; qlinear reads "gemm"')
        # Symmetric weights are stored with zeros of 8, and every GEMM kernel applies qzeros whatever the config says.
        # Nor does the layout have an act-order.
        settings.accept("zero_point sym desc_act w_bit q_group_size")
        # The first names are config.json's, which wins over a side file.
        bits = settings.choice("bits" if "bits" in settings else "w_bit", [4], 4)
        return Grouping(bits, settings.group_size("group_size" if "group_size" in settings else "q_group_size", 128))


class AutoRoundReader(GptqReader):
    name, layouts = "auto-round", (V1, V2, AWQ)

    def _usual(self, settings: Settings) -> Grouping:
        settings.accept("zero_point")  # kept where transformers has converted an AWQ config
        return Grouping(settings.get("bits", int), 128).overridden(settings)
