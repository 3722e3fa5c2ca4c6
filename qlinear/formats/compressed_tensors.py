"""Reads compressed-tensors checkpoints, as llm-compressor writes them."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qlinear.activations import Activations
from qlinear.formats.base import CPU, ONE_NUMBER, Reader, Recipe, Shape, StoredModule, is_head
from qlinear.formats.fp4 import Fp4Tensors
from qlinear.formats.fp8 import FLOAT_WEIGHTS_NOTICE, require_wide_blocks
from qlinear.formats.keys import REMEDY
from qlinear.formats.presets import PRESETS
from qlinear.formats.settings import Patterns, Settings
from qlinear.formats.tensors import DTYPE_NAMES, FLOATS
from qlinear.formats.words import unpack_words, word_count
from qlinear.number_types import FP4_GROUPS, Number
from qlinear.plain import BLOCK_COLUMNS, PlainLayer, scheme_for
from qlinear.scheme import ALL, Scheme, count_of
from qlinear.weight import QuantizedWeight

PACKED = "pack-quantized"
FP4_FORMATS = {kind: f"{kind}-{PACKED}" for kind in FP4_GROUPS}
FORMATS = (
    PACKED,
    *FP4_FORMATS.values(),
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
FP4_TENSORS = Fp4Tensors("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", divides=True)
OFFLINE_TRANSFORMS = ("weight_input", "weight_output")  # already multiplied into the weights
ZERO_TYPES = ("I8", "F8_E4M3", *FLOATS)
SCALE_TYPES = tuple(prefix + name for prefix in ("torch.", "") for name in ("float32", "float16", "bfloat16"))
# How scales were found and are stored, and sizes, which count only under the strategy that reads them.
INERT_ARGUMENTS = "observer observer_kwargs zp_dtype scale_dtype group_size block_structure actorder"


class Group(NamedTuple):
    """One entry of config_groups."""

    kind: Number
    rows: int  # that share a scale, or ALL
    columns: int
    symmetric: bool
    packed: bool | None  # None leaves it to the tensors
    act_order: bool
    activations: Activations | None
    static: bool
    fp4_inputs: bool = False
    or_per_channel: bool = False  # if the tensors say so

    def __str__(self) -> str:
        if self.columns == ALL:
            return f"{self.kind} weights per {'tensor' if self.rows == ALL else 'channel'}"
        size = f"groups of {self.columns}" if self.rows == 1 else f"blocks of {self.rows} x {self.columns}"
        return f"{self.kind} weights in {size}"


class CompressedTensorsReader(Reader):
    name = "compressed-tensors"
    markers = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx", "input_scale")

    def __init__(self, settings: Settings) -> None:
        _refuse_run_time_steps(settings)
        usual_format = settings.choice("format", FORMATS, "mixed-precision")
        self._groups: dict[str, Group] = {}  # by target
        settings.accept("version quantization_status global_compression_ratio")
        for preset, section in _config_groups(settings):
            targets = section.strings("targets")
            if "weights" in section:
                # This preset is per channel in compressed-tensors 0.13 and earlier.
                group = _parse_group(section, usual_format)._replace(or_per_channel=preset == "W8A16")
                self._groups |= dict.fromkeys(targets, group)
            else:  # such as the KV cache's
                section.accept("format input_activations output_activations")
                for target in targets if section.keys & {"input_activations", "output_activations"} else ():
                    self.notices.add(FLOAT_WEIGHTS_NOTICE, target[:100])
        self.promises_layers = bool(self._groups)
        self._ignored = set(settings.strings("ignore"))
        self._target_patterns = Patterns(_patterns_among(self._groups), settings, "config_groups")
        self._ignore_patterns = Patterns(_patterns_among(self._ignored), settings, "ignore")

    def prepare(self, module: StoredModule) -> Recipe:
        n, k = module.n, module.k
        group = self._group_of(module)
        if group.kind.is_fp4:
            return self._prepare_fp4(module, group)
        if group.or_per_channel and (scale := module.entry("weight_scale")) and scale.shape == (n, 1):
            group = group._replace(columns=ALL)
        packed = bool(module.entry("weight_packed")) if group.packed is None else group.packed
        bits, why, codes = group.kind.bits, str(group), "weight_packed" if packed else "weight"
        if packed:
            module.claim(codes, ["I32"], (n, word_count(k, bits)), why=why)
        else:
            module.claim(codes, [DTYPE_NAMES[group.kind.dtype]], (n, k), why=why)
        if packed or module.entry("weight_shape"):
            module.claim("weight_shape", ["I64", "I32"], (2,), why=why)

        shape = (count_of(n, group.rows), count_of(k, group.columns))
        shapes: list[Shape] = [shape, *(ONE_NUMBER if shape == (1, 1) else [shape[:1]] if shape[1] == 1 else [])]
        module.claim("weight_scale", FLOATS, *shapes, why=why)
        if not group.kind.is_integer:
            require_wide_blocks(module, "weight_scale", group.columns)
        zeros = module.entry("weight_zero_point")
        if zeros and zeros.dtype == "I32" and group.kind.is_integer:
            module.claim("weight_zero_point", ["I32"], (word_count(shape[0], bits), shape[1]), why=why)
        elif zeros or not group.symmetric:
            module.claim("weight_zero_point", ZERO_TYPES if group.symmetric else ["I8"], *shapes, why="zero points")
        if module.entry("weight_g_idx") or group.act_order:
            module.claim("weight_g_idx", ["I32", "I64"], (k,), why="act-order")
        _claim_input_range(module, group)

        def read(device: torch.device) -> PlainLayer:
            scales = module.read_floats("weight_scale", device).reshape(shape)
            values, zeros = _read_values(module, group, codes, device), _read_zeros(module, group, shape, device)
            g_idx = _read_g_idx(module, group, device)
            weight = QuantizedWeight(values, scales, zeros, g_idx, group.columns, group.rows)
            return PlainLayer(group.kind, weight, _read_activations(module, group))

        return module.recipe(group.kind, codes, read)

    def _prepare_fp4(self, module: StoredModule, group: Group) -> Recipe:
        _claim_input_range(module, group)
        recipe = FP4_TENSORS.prepare(module, group.kind, group.fp4_inputs, self.notices)

        def read(device: torch.device) -> PlainLayer:
            return recipe.read(device).to_plain()._replace(activations=_read_activations(module, group))

        return recipe._replace(read=read)

    def described_scheme(self, layer: str) -> Scheme | None:
        if self._ignores(layer) or (group := self._targeted([layer], ["Linear"] * (not is_head(layer)))) is None:
            return None
        return scheme_for(group.kind, group.activations, group.columns, group.rows, group.symmetric)

    def _group_of(self, module: StoredModule) -> Group:
        marker = next(filter(module.entry, self.markers), "weight")
        if self._ignores(module.prefix):
            raise module.error(marker, "belongs to a quantized layer, but the config has that layer under ignore")
        if (group := self._targeted(dict.fromkeys((module.prefix, module.name)), module.classes)) is None:
            raise module.error(marker, "belongs to a quantized layer, but no entry of config_groups targets that layer")
        return group

    def _ignores(self, name: str) -> bool:
        return name in self._ignored or bool(self._ignore_patterns.matching(name))

    def _targeted(self, names: Collection[str], classes: Collection[str]) -> Group | None:
        """An exact name comes first, then the patterns in sorted order, then the class."""
        patterns = [f"re:{text}" for name in names for text in self._target_patterns.matching(name)]
        return next((self._groups[target] for target in (*names, *patterns, *classes) if target in self._groups), None)


def _patterns_among(targets: Iterable[str]) -> list[str]:
    return sorted(target.removeprefix("re:") for target in targets if target.startswith("re:"))


def _config_groups(settings: Settings) -> Iterator[tuple[str | None, Settings]]:
    """Each with the name of its preset, where the config gives only that and the targets."""
    groups = settings.section("config_groups")
    for name, value in groups.values.items():
        if not isinstance(value, list):
            yield None, groups.section(name)
        elif (preset := name.upper()) in PRESETS:
            yield preset, groups.nested(name, PRESETS[preset] | {"targets": value})
        else:
            raise groups.error(name, f"is no preset that qlinear runs; it reads {', '.join(PRESETS)}. {REMEDY}")


def _refuse_run_time_steps(settings: Settings) -> None:
    sparsity = settings.section("sparsity_config")
    sparsity.choice("format", ["dense"], "dense", "the weights are stored sparse; ")
    sparsity.accept("targets ignore global_sparsity sparsity_structure registry_requires_subclass")
    for _, transform in settings.section("transform_config").sections("config_groups"):
        transform.accept("type randomize requires_grad head_dim precision")
        for index, step in enumerate(transform.get("apply", list, [])):
            location = step.get("location") if isinstance(step, dict) else step
            if not isinstance(step, dict) or str(location).lower() not in OFFLINE_TRANSFORMS:
                raise transform.error(
                    "apply",
                    f"has a {str(transform.values.get('type'))[:40]} transform at {str(location)[:40]!r}: the model "
                    f"needs that rotation at run time, which qlinear lacks. {REMEDY}",
                )
            transform.nested(f"apply[{index}]", step).accept("location targets ignore inverse")


def _parse_group(section: Settings, usual_format: str) -> Group:
    layout = section.choice("format", FORMATS, usual_format)
    if "output_activations" in section:
        raise section.refusal("output_activations", "qlinear does not quantize a layer's output")
    weights = section.section("weights")
    kind = _kind(weights, (4, 8), takes_fp4=True)
    strategy = "group" if kind.is_fp4 else _strategy(weights, ("tensor", "channel", "group", "block"))
    weights.choice("dynamic", [False], False)
    if strategy == "block":
        rows, columns = weights.block("block_structure")
    else:
        rows = ALL if strategy == "tensor" else 1
        columns = weights.group_size("group_size") if strategy == "group" else ALL
    if not kind.is_integer and layout == PACKED:
        raise section.error("weights", f"are floats, which {PACKED} cannot hold")
    packed = {PACKED: True, "int-quantized": False}.get(layout, None if kind.is_integer else False)
    act_order = _has_act_order(weights) and columns != ALL
    if act_order and kind.is_fp4:
        raise weights.refusal("actorder", f"that reorders FP4 weights, for which qlinear has no kernel. {REMEDY}")
    weights.accept(INERT_ARGUMENTS)

    inputs, activations, static = section.section("input_activations"), None, False
    inputs.accept(INERT_ARGUMENTS, "type symmetric strategy dynamic")  # the last are read unless they stay 16-bit
    fp4_inputs = kind.is_fp4 and inputs.get("num_bits", int, 8) == 4
    if fp4_inputs and _kind(inputs, [8], takes_fp4=True) is not kind:
        raise section.error("input_activations", f"are not {kind}, as the weights are. {REMEDY}")
    if inputs.values and inputs.get("num_bits", int, 8) < 16 and not fp4_inputs:
        input_kind = _kind(inputs, [8])
        static = not inputs.get("dynamic", bool, False)
        if not static:
            inputs.choice("scale_dtype", SCALE_TYPES, "float32", "dynamic scales would be rounded to that; ")
        scope = _strategy(inputs, ["tensor"] if static else ("tensor", "token", "group"))
        if scope == "group" and (size := inputs.group_size("group_size")) != BLOCK_COLUMNS:
            scope = "token" if size == ALL else f"{size} columns"
        activations = Activations(input_kind, scope, inputs.get("symmetric", bool, True))
    symmetric = weights.get("symmetric", bool, True)
    return Group(kind, rows, columns, symmetric, packed, act_order, activations, static, fp4_inputs)


def _has_act_order(weights: Settings) -> bool:
    if isinstance(weights.values.get("actorder"), bool):
        return weights.get("actorder", bool)
    return weights.choice("actorder", ("group", "dynamic", "weight", "static"), "weight") in ("group", "dynamic")


def _kind(arguments: Settings, int_bits: Collection[int], takes_fp4: bool = False) -> Number:
    if arguments.choice("type", ("int", "float"), "int") == "int":
        return Number(f"int{arguments.choice('num_bits', int_bits, 8)}")
    bits = arguments.choice("num_bits", [4, 8] if takes_fp4 else [8], 8, "no kernel takes such floats here; ")
    arguments.choice("symmetric", [True], True, f"FP{bits} has no zero points; ")
    if bits == 8:
        return Number.E4M3
    kinds = {size: kind for kind, size in FP4_GROUPS.items()}
    kind = kinds[arguments.choice("group_size", kinds, why="NVFP4 and MXFP4 have fixed groups; ")]
    _strategy(arguments, ("tensor_group", "group") if kind is Number.NVFP4 else ["group"])  # early NVFP4 says "group"
    return kind


def _strategy(arguments: Settings, allowed: Collection[str]) -> str:
    size = arguments.group_size("group_size") if "group_size" in arguments else None
    implied = "tensor" if size is None else "channel" if size == ALL else "group"
    return arguments.choice("strategy", allowed, implied)


def _claim_input_range(module: StoredModule, group: Group) -> None:
    if not group.static or group.activations is None:
        if module.entry("input_scale"):
            raise module.error("input_scale", "is a static scale, but the config has no static activations there")
        return
    module.claim_static_range("input_scale")
    if module.entry("input_zero_point") or not group.activations.symmetric:
        module.claim("input_zero_point", ("I32", *ZERO_TYPES), *ONE_NUMBER, why="asymmetric activations")


def _read_values(module: StoredModule, group: Group, codes: str, device: torch.device) -> Tensor:
    n, k = module.n, module.k
    if module.entry("weight_shape") and (said := module.read("weight_shape", CPU).tolist()) != [n, k]:
        raise module.error("weight_shape", f"holds {said}, but the model's config makes the layer [{n}, {k}]")
    values = module.read(codes, device)
    if codes == "weight_packed":
        return unpack_words(values, group.kind.bits, k)
    if group.kind.bits < 8 and not group.kind.holds(values):
        raise module.error(codes, f"spans {int(values.min())}..{int(values.max())}, but the config says 4 bits")
    return values


def _read_zeros(module: StoredModule, group: Group, shape: tuple[int, int], device: torch.device) -> Tensor | None:
    if not module.entry("weight_zero_point"):
        return None
    zeros = module.read("weight_zero_point", device)
    if zeros.dtype == torch.int32:
        zeros = unpack_words(zeros.T, group.kind.bits, shape[0]).T
    if not group.symmetric:
        return zeros.reshape(shape)
    if zeros.float().any():  # early releases store zeros for symmetric weights too
        raise module.error("weight_zero_point", "holds zero points, but the config says symmetric: true")
    return None


def _read_g_idx(module: StoredModule, group: Group, device: torch.device) -> Tensor | None:
    if not module.entry("weight_g_idx") or (module.read("weight_g_idx", device) == -1).all():  # never filled in
        return None
    g_idx = module.read_g_idx("weight_g_idx", group.columns, device)
    if g_idx is not None and not group.kind.is_integer:
        raise module.error("weight_g_idx", "reorders FP8 weights, for which qlinear has no kernel")
    return g_idx


def _read_activations(module: StoredModule, group: Group) -> Activations | None:
    if not group.static or group.activations is None:
        return group.activations
    zero = module.read("input_zero_point", CPU).float() if module.entry("input_zero_point") else None
    if zero is not None and group.activations.symmetric and zero.any():
        raise module.error("input_zero_point", "is not zero, but the config says symmetric: true")
    return Activations(group.activations.kind, static=module.read_static_range("input_scale", zero))
