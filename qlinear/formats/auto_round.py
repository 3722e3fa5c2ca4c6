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
        patterns = [key for key in self._rules if not re.fullmatch(r"\w+(\.\w+)*\.\d+(\.\w+)+(_proj|\.w\d)", key)]
        self._patterns = Patterns(patterns, settings, "extra_config")

    def prepare(self, module: StoredModule) -> Recipe:
        keys = [run for name in (module.prefix, module.name) for run in _runs(name) if run in self._rules]
        keys += self._patterns.matching(module.prefix, anywhere=True)
        candidates = [self._rules[key] for key in keys] or [self._default]
        if self._packing == AWQ:
            return prepare_awq(module, candidates)
        return prepare_gptq(module, candidates, v1=self._packing == V1)


def _runs(name: str) -> list[str]:
    """Each run of a name's dotted parts, the longest first."""
    parts = name.split(".")
    spans = ((start, size) for size in range(len(parts), 0, -1) for start in range(len(parts) - size + 1))
    return [".".join(parts[start : start + size]) for start, size in spans]


def _grouping(settings: Settings, default: Grouping) -> Grouping:
    settings.choice("data_type", ("int", "int_sym", "int_asym"), "int")
    if settings.get("act_bits", int, 16) < 16:
        raise settings.refusal("act_bits", "qlinear reads auto-round's weight-only checkpoints")
    return default.overridden(settings)
