"""Sees to it that plain transformers reads a folder of ours as the same model, or raises. Left to itself, it fills
whatever it cannot read with random weights."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from qlinear import private_names
from qlinear.formats.base import Writer
from qlinear.formats.compressed_tensors import FP4_FORMATS, PACKED
from qlinear.formats.compressed_tensors_writer import CompressedTensorsWriter
from qlinear.hf.match import has_stand_in
from qlinear.hf.names import EXPERT, LoadNames
from qlinear.layers.floats import is_conv1d, linear_base
from qlinear.models.anatomy import block_lists
from qlinear.models.stacks import is_stacked_experts
from qlinear.number_types import Number

# transformers checks the value of this key, and shows it in its error. vLLM and qlinear do not read it.
TRIPWIRES = {"compressed-tensors": "quantization_status", "gptq": "dataset"}
REMEDY = "load this with qlinear.from_pretrained"


def guarded(
    settings: dict[str, Any], model: Any, writer: Writer, layers: Mapping[str, str], tensors: Collection[str]
) -> dict[str, Any]:
    """The quantization config to write. `layers` gives each quantized layer's name among the written `tensors`."""
    if writer.name not in TRIPWIRES:  # it reads gpt-oss's format, and stops at the shapes of ModelOpt's FP4 tensors
        return settings
    plain = empty_twin(model)
    if not isinstance(writer, CompressedTensorsWriter):
        misread, failure = next(_gptq_misreadings(plain, settings, layers), None), None
    else:
        _give_stand_ins(plain)
        groups = {name: writer.group_of(stored) for name, stored in layers.items()}
        misread = next(_misreadings(plain, settings, layers, groups, tensors), None)
        failure = None if misread else _failure(plain, groups, tensors)
    if misread:
        notice = f"plain transformers cannot read {misread}, so it is made to raise an error; {REMEDY}"
        writer.notices.add(notice, type(model).__name__)
        return settings | {TRIPWIRES[writer.name]: REMEDY}
    if failure:
        writer.notices.add(f"plain transformers may raise an error, as it {failure}; {REMEDY}", type(model).__name__)
    return settings


def empty_twin(model: Any, **keywords: Any) -> Any:
    """On the meta device, and of the nearest class that a config is enough for."""
    kind: Any
    for kind in type(model).__mro__:
        with suppress(TypeError), torch.device("meta"):
            return private_names.model_from_config(kind, copy.deepcopy(model.config), **keywords)
    raise AssertionError("PreTrainedModel itself takes only a config")


def _give_stand_ins(plain: Any) -> None:
    for name, module in list(plain.named_modules()):
        if has_stand_in(module):
            with torch.device("meta"):
                stand_in = MODULES_TO_PATCH_FOR_QUANTIZATION[type(module).__name__]["module_name"]
                plain.set_submodule(name, stand_in(plain.config.get_text_config()))


def _misreadings(
    plain: Any, settings: dict[str, Any], layers: Mapping[str, str], groups: dict[str, Any], tensors: Collection[str]
) -> Iterator[str]:
    """It swaps nn.Linear layers for compressed ones, and expands single experts into stacks by one scheme."""
    names, modules, experts = LoadNames(plain, None), dict(plain.named_modules(remove_duplicate=False)), []
    for name, stored in layers.items():
        expert, converted = EXPERT.fullmatch(name), names.converted(f"{stored}.weight")
        if expert and expert["stack"] in modules and is_stacked_experts(modules[expert["stack"]]):
            experts.append(groups[name])
            if not converted:
                yield "this architecture's experts unless they are float"
        elif converted or not isinstance(modules.get(name), nn.Linear):
            yield f"quantized {'Conv1D layers' if is_conv1d(modules.get(name)) else f'layers such as {name}'}"
    for group in experts[:1]:
        weights = group["weights"]
        if any(other != group for other in experts):
            yield "experts in several schemes or group sizes"
        if not weights["symmetric"]:
            yield "experts with zero points"
        if group["format"] == FP4_FORMATS[Number.NVFP4]:
            yield "experts in NVFP4, whose global scales it leaves out"
        if not group["format"].endswith(PACKED) and (
            weights["type"] == "int" or weights["strategy"] not in ("tensor", "channel")
        ):
            yield "experts in W8A8 or in FP8 blocks"
    quantized = set(layers.values())
    for name in tensors:
        if EXPERT.fullmatch(name) and name.rpartition(".")[0] not in quantized and names.converted(name):
            yield "float experts beside quantized ones"
    scheme = settings.get("kv_cache_scheme")
    if scheme and not scheme.get("dynamic") and not any(name.endswith("attn.k_scale") for name in tensors):
        yield "KV-cache scales under these names"


def _failure(plain: Any, groups: dict[str, Any], tensors: Collection[str]) -> str | None:
    """What makes some releases raise by themselves. Others load the same model, and are not kept from it."""
    names = LoadNames(plain, None)
    weights = (name for name in tensors if name.endswith(".weight") and not EXPERT.fullmatch(name))
    if names.splits_weights() or any(map(names.converted, weights)):
        return "takes the float tensors that it rearranges for quantized ones"
    for name, module in plain.named_modules():
        size = (groups.get(name, {}).get("input_activations") or {}).get("group_size")
        if size and module.in_features % size:
            return f"needs K to be a multiple of {size} for these activations"
        private_names.mark_initialized(module, initialized=False)
        if name in groups and groups[name]["format"].endswith(PACKED):
            del module.weight
    for tensor in (*plain.parameters(), *plain.buffers()):
        private_names.mark_initialized(tensor)  # as loading leaves them
    try:
        with torch.device("meta"):
            plain.initialize_weights()
    except AttributeError:
        return "initializes weights that packed layers lack"
    except Exception:  # some initializers need real tensors, and so tell nothing here
        return None
    return None


def _gptq_misreadings(plain: Any, settings: dict[str, Any], layers: Mapping[str, str]) -> Iterator[str]:
    """optimum, which loads these for it, swaps every linear layer of the decoder's blocks, all in one way."""
    blocks = tuple(f"{name}." for name in block_lists(plain)[:1])
    if layers.keys() != {name for name, one in plain.named_modules() if name.startswith(blocks) and linear_base(one)}:
        yield "GPTQ files in which other layers are quantized than all those of the blocks"
    if any(rule.startswith("+:") for rule in settings["dynamic"]):
        yield "GPTQ files with several schemes"


def restacked(module: Any, slices: Mapping[str, Tensor]) -> Tensor:
    """Single float experts as one stack, which is the only way that it reads them beside quantized layers."""
    experts = filter(None, map(EXPERT.fullmatch, slices))
    order = sorted(experts, key=lambda one: (int(one["index"]), one["projection"] not in ("gate_proj", "w1")))
    rows = torch.cat([slices[expert[0]] for expert in order])
    stack = rows.view(int(order[-1]["index"]) + 1, -1, rows.shape[1])
    return stack.mT.contiguous() if getattr(module, "is_transposed", False) else stack


def as_single_experts(stored: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The other way round, for the experts that `has_stand_in`. Theirs are [experts, K, N], with the gate first."""
    owner, _, role = stored.rpartition(".")
    projections = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
    for index, weight in enumerate(stack):
        for projection, rows in zip(projections, weight.T.chunk(len(projections)), strict=True):
            yield f"{owner}.{index}.{projection}.weight", rows.clone(memory_format=torch.contiguous_format)
