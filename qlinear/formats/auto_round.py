"""auto-round's own config, over GPTQ's or AWQ's tensors."""

import re

from qlinear.formats.awq import prepare_awq
from qlinear.formats.gptq import Grouping, prepare_gptq
from qlinear.formats.settings import Patterns, Settings
from qlinear.formats.stored import Reader, Recipe, StoredModule

V1, AWQ = "auto_round:auto_gptq", "auto_round:auto_awq"
PACKINGS = (V1, AWQ, "auto_round", "auto_round:gptqmodel")


class AutoRoundReader(Reader):
    name = "auto-round"
    markers = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        # Early releases name the packing under "backend", where later ones have the name of a kernel.
        old = "packing_format" not in settings and settings.get("backend", str, "").startswith("auto_round")
        self._packing = settings.choice("backend" if old else "packing_format", PACKINGS, V1)
        if settings.values.get("rotation_config"):
            raise settings.refusal("rotation_config", "the inputs need a rotation at run time, which qlinear lacks")
        self._default = _grouping(settings, Grouping(settings.get("bits", int), 128, False, False))
        self._rules = {
            key: _grouping(rule, self._default)
            for key, rule in settings.sections("extra_config")
            if rule.get("bits", int, self._default.bits) < 16
        }
        # Thousands of exact names are usual, and need no pattern.
        patterns = [key for key in self._rules if not re.fullmatch(r"\w+(\.\w+)*\.\d+(\.\w+)+", key)]
        self._patterns = Patterns(patterns, settings, "extra_config")

    def prepare(self, module: StoredModule) -> Recipe:
        tails = [
            name.split(".", cut)[-1] for name in (module.prefix, module.name) for cut in range(name.count(".") + 1)
        ]
        keys = [tail for tail in tails if tail in self._rules] + self._patterns.matching(module.prefix, anywhere=True)
        candidates = [self._rules[key] for key in keys] or [self._default]
        if self._packing == AWQ:
            return prepare_awq(module, candidates)
        return prepare_gptq(module, candidates, v1=self._packing == V1)


def _grouping(settings: Settings, default: Grouping) -> Grouping:
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    if settings.get("act_bits", int, 16) < 16:
        raise settings.refusal("act_bits", "qlinear reads auto-round's weight-only checkpoints")
    return default.overridden(settings)
