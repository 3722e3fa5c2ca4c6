"""Matches a checkpoint's tensors to a model by their headers alone, and accounts for every one on both sides."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from qlinear import private_names
from qlinear.checkpoints.files import TensorFiles
from qlinear.checkpoints.source import LayerSource, applies_to
from qlinear.formats.base import Reader, StoredModule
from qlinear.formats.settings import CheckpointError
from qlinear.formats.tensors import DTYPE_NAMES, FLOATS
from qlinear.hf.names import EXPERT, LoadNames
from qlinear.hf.stacked_files import unstacked
from qlinear.layers.floats import has_own_forward, is_conv1d, linear_base, weight_shape
from qlinear.models.anatomy import tied_weights
from qlinear.models.experts import replace_experts
from qlinear.models.stacks import is_stacked_experts
from qlinear.models.writes import written_layers
from qlinear.notices import Notices
from qlinear.number_types import WEIGHT_TYPES
from qlinear.scheme import Scheme
from qlinear.weight import extremes

KV_CACHE = re.compile(
    r".*(attn|attention)\w*\.(([qkv]|kv|prob)_|[kv]_proj\.(k|v|output)_)(scale|zero_point|(?<=_proj\.[kv]_)bias)"
)
RECOMPUTED = re.compile(r".*(rotary_emb\.inv_freq|position_ids|\.(attn|attention)\.(masked_)?bias)")
CODE_DTYPES = {DTYPE_NAMES[kind.dtype] for kind in WEIGHT_TYPES}
INPUT_RANGE = ("input_scale", "activation_scale", "input_zero_point", "input_global_scale")
MTP = re.compile(r"\bmtp(_\w+)?\.")  # multi-token prediction
MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


@dataclass
class Match:
    """Keys are names in the model."""

    files: TensorFiles
    layers: dict[str, LayerSource] = field(default_factory=dict)  # become QuantLinear
    expanded: dict[str, LayerSource] = field(default_factory=dict)  # quantized, but the model needs them as floats
    stacks: list[str] = field(default_factory=list)  # of experts, which become single layers
    floats: dict[str, str] = field(default_factory=dict)  # the name to give transformers: the name in the files
    slices: dict[tuple[str, int], list[str]] = field(default_factory=dict)  # of float stacks, and how many kinds
    untied: list[str] = field(default_factory=list)  # tied by the config, but with quantized weights of their own
    found: dict[str, str] = field(default_factory=dict)  # each of the model's tensors: one that it comes from
    kv_scales: list[str] = field(default_factory=list)  # by their names in the files, like `unused`
    unused: list[str] = field(default_factory=list)  # which other engines may run, as multi-token prediction
    takes_a_part: bool = False  # whether the user chose a class that needs only some of the tensors
    notices: Notices = field(default_factory=Notices)
    problems: list[CheckpointError] = field(default_factory=list)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if error not in self.problems[-1:]:
                self.problems.append(error)

    def require_weights_of(self, scheme: Scheme) -> None:
        """Quantizing again would lose accuracy, so a scheme may only choose the activations."""
        kinds = sorted({source.recipe.kind for source in self.layers.values()})
        if not any(applies_to(scheme, kind) for kind in kinds):
            raise ValueError(
                f"{self.files.listing} has {' and '.join(kinds) or 'float'} weights, and {scheme.name} has "
                f"{scheme.weights} ones. Stored weights are not quantized again: choose a scheme with the same "
                "weights, or load the float model with this one"
            )

    def expand(self, model: Any, name: str) -> Tensor:
        weight = self.expanded[name].floats(torch.device("cpu"))
        return (weight.T if is_conv1d(model.get_submodule(name)) else weight).contiguous()

    def read_finite(self, stored: str) -> Tensor:
        ends = extremes(tensor := self.files.read(stored))
        may_be_infinite = tensor.numel() == 1 or "mask" in stored  # as an open bound is
        if ends.isnan().any() or (ends.isinf().any() and not may_be_infinite):
            raise self.files.error(stored, "holds NaN or infinity")
        return tensor

    def raise_first_problem(self) -> None:
        if self.problems:
            first, more = self.problems[0], len(self.problems) - 1
            raise CheckpointError(f"{first}. (`qlinear inspect` lists {more} more problems)") if more else first


def match_tensors(
    model: Any, files: TensorFiles, reader: Reader | None, key_mapping: Any = None, takes_a_part: bool = False
) -> Match:
    """`model` is on the meta device, and its quantized experts get unstacked."""
    if reader is not None and reader.stacks:
        files = unstacked(files, model, LoadNames(model, key_mapping), reader.stacks)
    match = Match(files, takes_a_part=takes_a_part, notices=Notices() if reader is None else reader.notices)
    prefixes = quantized_prefixes(files, reader)
    if reader is not None and reader.promises_layers and not prefixes:
        raise CheckpointError(
            f"{files.listing}: the config says {reader.name}, but no tensor is named like a quantized layer's "
            f"(*.{reader.markers[0]})"
        )
    _unstack_quantized_experts(model, match, prefixes, LoadNames(model, key_mapping))
    names = LoadNames(model, key_mapping)
    claimed, written = set[str](), written_layers(model) if prefixes else set()
    for prefix, own in prefixes.items():
        name = names.renamed(f"{prefix}.weight") or names.renamed(prefix) or ""  # some files leave out ".weight"
        if reader is not None and name.endswith(".weight") and name not in match.found:
            match.found |= dict.fromkeys((name, name.removesuffix("weight") + "bias"), own[0])
            claimed |= _match_layer(model, match, reader, prefix, name, own, written)

    for stored in files.entries:
        if stored not in claimed:
            with match.collecting():
                _match_float(model, match, names, stored)
    for (name, kinds), slices in match.slices.items():
        with match.collecting():
            _check_slices(files, slices, names.state[name].shape, kinds)
    _find_missing(model, match, names)
    return match


def has_stand_in(module: nn.Module) -> bool:
    """Whether transformers gives these experts, such as Llama 4's, single layers under compressed-tensors."""
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    return patch is not None and "compressed-tensors" in patch["quantization_methods"]


def quantized_prefixes(files: TensorFiles, reader: Reader | None) -> dict[str, list[str]]:
    """Each quantized module's prefix, and the names of its tensors."""
    tensors, quantized = defaultdict(list), set()
    for name, entry in files.entries.items():
        prefix, _, suffix = name.rpartition(".")
        tensors[prefix].append(name)
        if (
            reader is not None
            and not _scales_float_input(files, name)
            and (suffix in reader.markers or (suffix == "weight" and entry.dtype in CODE_DTYPES))
        ):
            quantized.add(prefix)
    return {prefix: names for prefix, names in tensors.items() if prefix in quantized}


def _scales_float_input(files: TensorFiles, name: str) -> bool:
    """Whether this is the static range of the input of a layer whose weight is float."""
    prefix, _, suffix = name.rpartition(".")
    weight = files.entries.get(f"{prefix}.weight")
    return suffix in INPUT_RANGE and weight is not None and weight.dtype in FLOATS


def _unstack_quantized_experts(model: Any, match: Match, prefixes: dict[str, list[str]], names: LoadNames) -> None:
    stacks = dict.fromkeys(expert["stack"] for expert in map(EXPERT.fullmatch, prefixes) if expert)
    present = {
        (expert["stack"], int(expert["index"])) for expert in map(EXPERT.fullmatch, match.files.entries) if expert
    }
    for stored in sorted({stack for stack, _ in present}) if prefixes else ():
        name = (names.renamed(f"{stored}.down_proj") or "").removesuffix(".down_proj")
        module = model.get_submodule(name)
        if is_stacked_experts(module) and (has_stand_in(module) or stored in stacks):
            for index in range(len(module.down_proj)):  # before the work of making so many layers
                if (stored, index) not in present:
                    raise match.files.error(f"{stored}.{index}.*", "is missing: the config has more experts")
            replace_experts(model, name)
            match.stacks.append(name)


def _match_layer(
    model: Any, match: Match, reader: Reader, prefix: str, weight: str, own: list[str], written: set[str]
) -> set[str]:
    """Returns the tensors that it has dealt with. `written` are the layers whose weight the model writes to."""
    name = weight.removesuffix(".weight")
    module = model.get_submodule(name)
    with match.collecting():
        if module.weight.ndim != 2:
            entry = match.files.entries[own[0]]
            raise match.files.error(own[0], f"is {entry}, as if quantized, but {name} has no weight matrix")
        base = linear_base(module)
        kind = type(module).__name__
        classes = (kind, "Embedding" if isinstance(module, nn.Embedding) else "Linear")
        stored = StoredModule(match.files, prefix, name, classes, *weight_shape(module))
        has_bias = getattr(module, "bias", None) is not None
        if has_bias or stored.entry("bias"):
            stored.claim("bias", FLOATS, (stored.n,))
        source = LayerSource(stored, reader.prepare(stored), has_bias)
        if not has_bias and stored.entry("bias") and match.files.read(f"{prefix}.bias").any():  # auto-gptq adds zeros
            raise stored.error("bias", "is not zero, but the model's config gives that layer no bias")
        if base and not has_own_forward(module, base) and name not in written:
            match.layers[name] = source
        else:
            match.expanded[name] = source
            match.floats |= {f"{name}.bias": f"{prefix}.bias"} if has_bias else {}
            cause = "that the model writes to" if name in written else f"of {kind}, which is no plain linear layer,"
            match.notices.add(f"weights {cause} are expanded to floats", name)
        return stored.claimed
    return set(own)


def _match_float(model: Any, match: Match, names: LoadNames, stored: str) -> None:
    entry = match.files.entries[stored]
    if conversion := names.converted(stored):
        key, targets = conversion.spelling, conversion.targets
        stack = targets[0], conversion.sources
        if stack not in match.slices and (other := match.found.get(targets[0])) and not names.converted(other):
            raise match.files.error(stored, f"is extra: {other} fills that part of the model already")
        if len(targets) == 1 and names.state[targets[0]].ndim == 3 and EXPERT.fullmatch(stored):
            match.slices.setdefault(stack, []).append(stored)
    elif name := names.renamed(stored):
        if name in match.found:
            raise match.files.error(stored, f"is extra: {match.found[name]} fills that part of the model already")
        # transformers would take a float expert beside quantized ones for a slice of the stack that is gone.
        key, targets = name if EXPERT.fullmatch(name) else stored, [name]
    else:
        return _set_aside(model, match, stored)
    match.found |= dict.fromkeys(targets, stored)
    expected = names.state[targets[0]]
    if expected.is_floating_point() and entry.dtype not in FLOATS:
        raise match.files.error(
            stored, f"is {entry}, but no quantization config that qlinear can read says how to make floats of it"
        )
    if not conversion and entry.shape != expected.shape:
        raise match.files.error(stored, f"is {entry}, but the model's config calls for {list(expected.shape)}")
    match.floats[key] = stored


def _check_slices(files: TensorFiles, stored: list[str], stack: torch.Size, kinds: int) -> None:
    """transformers stacks whichever float experts it finds, in order, so a gap would shift the rest."""
    (experts, rows, columns), indices = stack, defaultdict(set)
    usual, transposed = (rows // kinds, columns), (columns // kinds, rows)  # as some architectures stack them
    shape = transposed if all(files.entries[name].shape == transposed for name in stored) else usual
    for expert in filter(None, map(EXPERT.fullmatch, stored)):
        if (entry := files.entries[expert[0]]).shape != shape:
            raise files.error(expert[0], f"is {entry}, but the model's config calls for {list(shape)}")
        indices[f"{expert['stack']}.{{}}.{expert['projection']}{expert['role']}"].add(int(expert["index"]))
    for template, present in indices.items():
        if wrong := present ^ set(range(experts)):
            state = "extra" if min(wrong) in present else "missing"
            raise files.error(template.replace("{}", str(min(wrong))), f"is {state}: the config has {experts} experts")
    if len(indices) != kinds:
        raise files.error(
            stored[0], f"is one of {kinds} projections that belong together, but {len(indices)} are there"
        )


def _set_aside(model: Any, match: Match, stored: str) -> None:
    if KV_CACHE.fullmatch(stored):
        match.kv_scales.append(stored)
    elif RECOMPUTED.fullmatch(stored):
        return
    elif _scales_float_input(match.files, stored):
        match.notices.add("activations stay 16-bit where the weights are float, so their scales are dropped", stored)
    elif (
        match.takes_a_part
        or _predicts_further_tokens(model, stored)
        or any(re.search(pattern, stored) for pattern in private_names.ignored_tensors(model))
    ):
        match.unused.append(stored)
    else:
        cause = f"is extra: {type(model).__name__}, with this config, has no place for it"
        raise match.files.error(stored, cause + " (AWQ's scaled activations)" * stored.endswith("act.scales"))


def _predicts_further_tokens(model: Any, stored: str) -> bool:
    """Such layers have a name of their own, or follow the last block in the number that the config gives."""
    config, index = model.config.get_text_config(), re.search(r"\blayers\.([0-9]{1,9})\.", stored)
    counts = [count for key in MTP_COUNTS if isinstance(count := getattr(config, key, None), int)]
    follows = index and counts and 0 <= int(index[1]) - config.num_hidden_layers < max(counts)
    return bool(follows or MTP.search(stored))


def _find_missing(model: Any, match: Match, names: LoadNames) -> None:
    quantized = {f"{name}.weight" for name in match.layers}
    match.untied = [tie[0] for tie in tied_weights(model).items() if quantized.intersection(tie)]
    ties = [tie for tie in tied_weights(model).items() if tie[0] not in match.untied]
    sources = {source for tie in ties for source in tie[1:] if match.found.keys() & tie}
    optional = sources | {target for target, source in ties if source in sources}
    ignored = private_names.optional_tensors(model)
    missing = [name for name in names.state if name not in match.found and name not in optional]
    # Missing tensors come first, since they often explain the extra ones.
    match.problems[:0] = [
        match.files.error(name, "is missing")
        for name in missing
        if not any(re.search(pattern, name) for pattern in ignored)
    ]
