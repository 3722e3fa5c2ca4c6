"""GPTQ checkpoints, v1 and v2."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qlinear.formats.base import Recipe, Shape, StoredModule, UnfitError, Writer, integer_zeros, is_head
from qlinear.formats.fusion import vllm_modules
from qlinear.formats.keys import (
    AUTO_ROUND_ACTIVATIONS,
    AUTO_ROUND_TUNING,
    GPTQ_TUNING,
    REMEDY,
    accept_all_but_run_time_steps,
)
from qlinear.formats.layouts import V1, V2
from qlinear.formats.settings import Patterns, Settings
from qlinear.formats.tensors import FLOATS
from qlinear.formats.words import pack_words, unpack_words, word_count
from qlinear.number_types import Number
from qlinear.plain import PlainLayer, per_row
from qlinear.scheme import ALL, count_of
from qlinear.weight import QuantizedWeight

# v1 stores each zero point less one, subtracted from the whole word: a zero of 0 borrows from its neighbour.
V1_OFFSETS = {4: 0x11111111, 8: 0x01010101}
INT_TYPES = ("int", "int_sym", "int_asym")  # as auto-round names them


class Grouping(NamedTuple):
    """What a config of the GPTQ family says of a layer. AWQ and auto-round use the same keys."""

    bits: int
    group_size: int
    sym: bool = False
    desc_act: bool = False

    def overridden(self, settings: Settings) -> "Grouping":
        return Grouping(
            settings.choice("bits", (4, 8), self.bits),
            settings.group_size("group_size", self.group_size),
            settings.get("sym", bool, self.sym),
            settings.get("desc_act", bool, self.desc_act) and not settings.get("static_groups", bool, False),
        )

    def __str__(self) -> str:
        return f"{self.bits} bits " + ("per channel" if self.group_size == ALL else f"in groups of {self.group_size}")


class Overrides:
    """Other groupings for some modules, under GPTQModel's `dynamic` and auto-round's `extra_config`.

    It also accounts for the keys that the family shares, since each of these tools exports to the others' formats.
    """

    def __init__(self, settings: Settings, default: Grouping) -> None:
        self._default = default
        _require_weight_only(settings)
        settings.choice("data_type", INT_TYPES, "int")
        accept_all_but_run_time_steps(settings.section("meta"))  # free-form notes on the run

        # A "-:" rule leaves a module float, which its tensors show as well.
        rules = ((text, rule) for text, rule in settings.sections("dynamic") if not _is_exclusion(text, rule))
        self._rules = {text.removeprefix("+:"): own for text, own in self._groupings(rules)}
        self._exact = {name: text for text in self._rules if text == _only(name := text[1:-1].replace("\\.", "."))}
        exact_texts = set(self._exact.values())
        self._patterns = Patterns([text for text in self._rules if text not in exact_texts], settings, "dynamic")

        self._extras = dict(self._groupings(settings.sections("extra_config")))
        # Thousands of exact names are usual, and need no pattern.
        texts = [key for key in self._extras if not re.fullmatch(r"\w+(\.\w+)*\.\d+(\.\w+)+(_proj|\.w\d)", key)]
        self._extra_patterns = Patterns(texts, settings, "extra_config")

    def candidates(self, module: StoredModule) -> list[Grouping]:
        """The first match should win, but transformers sorts the rules when it saves a config. So tensors choose."""
        names = dict.fromkeys((module.prefix, module.name))
        texts = [self._exact[name] for name in names if name in self._exact]
        texts += [text for name in names for text in self._patterns.matching(name)]
        extras = [run for name in names for run in _runs(name) if run in self._extras] if self._extras else []
        extras += self._extra_patterns.matching(module.prefix, anywhere=True)
        return [self._rules[text] for text in texts] + [self._extras[key] for key in extras] or [self._default]

    def _groupings(self, rules: Iterable[tuple[str, Settings]]) -> Iterator[tuple[str, Grouping]]:
        for text, rule in rules:
            _require_weight_only(rule)
            if rule.get("bits", int, self._default.bits) < 16:
                rule.choice("data_type", INT_TYPES, "int")
                yield text, self._default.overridden(rule)
            else:
                rule.accept("data_type group_size sym desc_act")


def _is_exclusion(text: str, rule: Settings) -> bool:
    if text.startswith("-:"):
        rule.read.update(rule.values)  # which GPTQModel never looks at
    return text.startswith("-:")


def _require_weight_only(settings: Settings) -> None:
    if settings.get("act_bits", int, 16) < 16:
        raise settings.refusal("act_bits", f"qlinear reads auto-round's weight-only checkpoints. {REMEDY}")
    settings.accept(AUTO_ROUND_ACTIVATIONS, AUTO_ROUND_TUNING, GPTQ_TUNING)


def _runs(name: str) -> list[str]:
    """Each run of a name's dotted parts, the longest first."""
    parts = name.split(".")
    spans = ((start, size) for size in range(len(parts), 0, -1) for start in range(len(parts) - size + 1))
    return [".".join(parts[start : start + size]) for start, size in spans]


def claim_grouped(module: StoredModule, candidates: Sequence[Grouping], along_k: bool) -> Grouping:
    """Claims qweight, qzeros and scales, for the first grouping that they fit."""
    n, k = module.n, module.k

    def shapes(grouping: Grouping) -> dict[str, Shape]:
        bits, groups = grouping.bits, count_of(k, grouping.group_size)
        qweight = (word_count(k, bits), n) if along_k else (k, word_count(n, bits))
        return {"qweight": qweight, "scales": (groups, n), "qzeros": (groups, word_count(n, bits))}

    def fits(grouping: Grouping) -> bool:
        return all((entry := module.entry(name)) and entry.shape == shape for name, shape in shapes(grouping).items())

    fitting = list(filter(fits, candidates)) or candidates
    grouping = fitting[0]._replace(sym=all(one.sym for one in fitting), desc_act=all(one.desc_act for one in fitting))
    for suffix, shape in shapes(grouping).items():
        module.claim(suffix, FLOATS if suffix == "scales" else ["I32"], shape, why=str(grouping))
    return grouping


def grouped_layer(
    module: StoredModule, grouping: Grouping, values: Tensor, zeros: Tensor, g_idx: Tensor | None = None
) -> PlainLayer:
    """`zeros` is [groups, N]."""
    asymmetric = bool(zeros.any())
    if grouping.sym and asymmetric:
        raise module.error(
            "qzeros",
            "holds zero points, but the config says sym: true. One of them is wrong, or GPTQ v1 and v2 are mixed up",
        )
    scales = module.read_floats("scales", values.device).T
    weight = QuantizedWeight(values, scales, zeros.T if asymmetric else None, g_idx, grouping.group_size)
    return PlainLayer(Number(f"int{grouping.bits}"), weight)


def prepare_gptq(module: StoredModule, candidates: Sequence[Grouping], v1: bool) -> Recipe:
    grouping = claim_grouped(module, candidates, along_k=True)
    bits, group_size = grouping[:2]
    ordered = module.entry("g_idx") or (grouping.desc_act and count_of(module.k, group_size) > 1)
    if ordered:
        module.claim("g_idx", ["I32", "I64"], (module.k,), why="desc_act" * grouping.desc_act)

    def read(device: torch.device) -> PlainLayer:
        values = unpack_words(module.read("qweight", device).T, bits, module.k)
        zeros = unpack_words(module.read("qzeros", device) + v1 * V1_OFFSETS[bits], bits, module.n)
        g_idx = module.read_g_idx("g_idx", group_size, device) if ordered else None
        return grouped_layer(module, grouping, values, zeros, g_idx)

    return module.recipe(Number(f"int{bits}"), "qweight", read)


def is_own_gptq_config(values: dict[str, Any]) -> bool:
    """Whether qlinear wrote this config, which is then complete: it writes no side file."""
    rules = values.get("dynamic")
    if values.keys() != {*Grouping._fields, "quant_method", "checkpoint_format", "lm_head", "dynamic"}:
        return False
    if not isinstance(rules, dict) or not all(isinstance(rule, dict) for rule in rules.values()):
        return False
    symmetric = all(part.get("sym", True) for part in (values, *rules.values()))
    exact = all(text.startswith(("+:^", "-:^")) for text in rules)
    return exact and (values["quant_method"], values["checkpoint_format"]) == ("gptq", V1 if symmetric else V2)


class GptqWriter(Writer):
    """Symmetric weights as v1, which every reader knows, and others as v2, which loses no zero point."""

    name = "gptq"

    def __init__(self, v1: bool) -> None:
        super().__init__()
        self._v1 = v1
        self._groupings: dict[str, Grouping] = {}

    def tensors(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        if not layer.kind.is_integer or layer.activations:
            raise UnfitError("FP4 weights" if layer.kind.is_fp4 else "8-bit activations or FP8 weights")
        weight, bits = per_row(layer.weight), layer.kind.bits
        (n, k), group_size = weight.values.shape, weight.group_size
        if n * bits % 32 or k * bits % 32:
            raise UnfitError(f"a size that is not a multiple of {32 // bits}")
        if weight.scales.shape[1] != count_of(k, group_size):
            raise UnfitError("uneven groups")
        zeros = integer_zeros(layer, weight)
        if zeros is not None and self._v1:
            raise UnfitError("zero points")
        zeros = torch.zeros_like(weight.scales, dtype=torch.int8) if zeros is None else zeros
        g_idx = torch.arange(k) // (k if group_size == ALL else group_size) if weight.g_idx is None else weight.g_idx
        halves = weight.scales.half()  # which is all that most readers take
        self._groupings[name] = Grouping(bits, group_size, weight.zeros is None, weight.g_idx is not None)
        return {
            "qweight": pack_words(weight.values, bits).T,
            "qzeros": pack_words(zeros.T, bits) - self._v1 * V1_OFFSETS[bits],
            "scales": (halves if torch.equal(halves.float(), weight.scales.float()) else weight.scales).T,
            "g_idx": g_idx.int(),
        }

    def settings(self, float_layers: list[str], aliases: Mapping[str, list[str]]) -> dict[str, Any]:
        ((usual, _),) = Counter(self._groupings.values()).most_common(1)
        groupings: dict[str, Grouping | None] = {**dict.fromkeys(float_layers), **self._groupings}
        # vLLM matches the rules against the names of its own modules, such as qkv_proj.
        for name, parts in vllm_modules(groupings).items():
            if len({groupings[part] for part in parts}) == 1:
                groupings.setdefault(name, groupings[parts[0]])
        rules: dict[str, Any] = {f"-:{_only(name)}": {} for name, own in groupings.items() if own is None}
        rules |= {f"+:{_only(name)}": own._asdict() for name, own in groupings.items() if own and own != usual}
        return usual._asdict() | {
            "quant_method": "gptq",
            "checkpoint_format": "gptq" if self._v1 else "gptq_v2",
            "lm_head": any(map(is_head, self._groupings)),
            "dynamic": rules,
        }


def _only(name: str) -> str:
    """A pattern that matches this name and no other."""
    return f"^{re.escape(name)}$"
