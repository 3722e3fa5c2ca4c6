"""The quantization config of a folder that we write."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from qlinear.checkpoints.packed import packed_settings
from qlinear.formats.base import Writer
from qlinear.formats.kv_cache import KvCache
from qlinear.hf.names import MIXTRAL_NAMES, SaveNames
from qlinear.hf.portability import guarded
from qlinear.models.stacks import expert_names

STACK = re.compile(r"(.*\bexperts)\.down_proj")


def quantization_settings(
    model: Any,
    writer: Writer | None,
    layers: Collection[str],
    tensors: Collection[str],
    kv_cache: KvCache,
    in_files: Mapping[str, str] | None = None,
    unused: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Any]:
    """Once `writer` has written the quantized `layers`, among `tensors`. Adds to its notices.

    `in_files` is as for `SaveNames`, and `unused` has the shapes of the float tensors that the model does not run.
    """
    if writer is None:
        return kv_cache.added_to(packed_settings())
    floats, stored_name = float_layers(model, layers), SaveNames(model, in_files).stored
    names = {name: stored_name(name) for name in (*floats, *layers)}
    aliases = {stored: _other_spellings(model, name, names) for name, stored in names.items()}
    settings = writer.settings([*(names[name] for name in floats), *_layers_among(unused or {})], aliases)
    return guarded(kv_cache.added_to(settings), model, writer, {name: names[name] for name in layers}, tensors)


def float_layers(model: Any, quantized: Collection[str]) -> list[str]:
    """What another loader might take for linear layers, such as routers and experts, and is not quantized."""
    found = []
    for name, module in model.named_modules(remove_duplicate=False):
        if getattr(module._parameters.get("down_proj"), "ndim", 0) == 3:
            found += [f"{name}.{part}" for part in expert_names(module)]
        elif getattr(module._parameters.get("weight"), "ndim", 0) == 2 and not isinstance(module, nn.Embedding):
            found.append(name)
    return [name for name in found if name not in quantized]


def _layers_among(shapes: Mapping[str, Sequence[int]]) -> Iterator[str]:
    for name, shape in shapes.items():
        if len(shape) == 2 and name.endswith(".weight"):
            yield name.removesuffix(".weight")
        elif len(shape) == 3 and (stack := STACK.fullmatch(name)):
            yield from (f"{stack[1]}.{index}.{part}" for index in range(shape[0]) for part in MIXTRAL_NAMES.values())


def _other_spellings(model: Any, name: str, taken: Collection[str]) -> list[str]:
    """Its name in this class, in the base model or one with a head, and in the text model of a multimodal one."""
    prefix = f"{model.base_model_prefix}."
    others = (
        prefix + name if model.base_model is model else name.removeprefix(prefix),
        name.replace("language_model.", ""),
    )
    return [name, *(other for other in others if other not in taken)]
