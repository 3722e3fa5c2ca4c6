"""auto-round's own config, over GPTQ's or AWQ's tensors."""

from qlinear.formats.awq import prepare_awq
from qlinear.formats.base import Reader, Recipe, StoredModule
from qlinear.formats.gptq import Grouping, Overrides, prepare_gptq
from qlinear.formats.layouts import AWQ, V1, V2, layout_among
from qlinear.formats.settings import Settings


class AutoRoundReader(Reader):
    name = "auto-round"
    markers = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        self._layout = layout_among(settings, V1, V2, AWQ)
        settings.accept("zero_point")  # kept where transformers has converted an AWQ config
        default = Grouping(settings.get("bits", int), 128, False, False)
        self._overrides = Overrides(settings, default.overridden(settings))

    def prepare(self, module: StoredModule) -> Recipe:
        candidates = self._overrides.candidates(module)
        if self._layout == AWQ:
            return prepare_awq(module, candidates)
        return prepare_gptq(module, candidates, v1=self._layout == V1)
