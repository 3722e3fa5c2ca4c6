"""Finds the parts of a model that decide what is quantized by default: its blocks, its routers and its ties."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

GATES = ("gate", "shared_expert_gate")
TOWER = re.compile("vision|visual|image|audio|speech")


def transformers_models(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost ones, which may be the module itself."""
    if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__):
        yield name, module
    else:
        for key, child in module.named_children():
            yield from transformers_models(child, joined(name, key))


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def block_lists(model: Any) -> list[str]:
    """The names of a transformers model's lists of blocks: the decoder's first, and then a text or speech encoder's."""
    lists = _blocks_within(model.get_decoder()) or _blocks_within(model)
    if model.config.is_encoder_decoder and getattr(model.get_encoder(), "main_input_name", "") != "pixel_values":
        lists += _blocks_within(model.get_encoder())
    names = {module: name for name, module in model.named_modules()}
    return list(dict.fromkeys(names[blocks] for blocks in lists))


def _blocks_within(part: nn.Module) -> list[nn.Module]:
    """The largest list of blocks outside any tower, and other lists of the same kind of block."""
    lists = [
        module
        for name, module in part.named_modules()
        if isinstance(module, nn.ModuleList) and any(block._modules for block in module) and not TOWER.search(name)
    ]
    lists.sort(key=lambda blocks: -sum(tensor.numel() for tensor in (*blocks.parameters(), *blocks.buffers())))
    return [blocks for blocks in lists if type(blocks[0]) is type(lists[0][0])]


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the layer is, or lies within, a module that weighs experts. A "gate" is one only beside them."""
    parts = name.split(".")
    gate_owners = (".".join(parts[:index]) for index, part in enumerate(parts) if part in GATES)
    return "router" in parts or any(_has_experts(model.get_submodule(owner)) for owner in gate_owners)


def _has_experts(module: nn.Module) -> bool:
    return "moe" in type(module).__name__.lower() or any("expert" in child for child in module._modules)


def tied_weights(model: Any) -> dict[str, str]:
    """As a transformers model declares them, which holds before it is loaded and while it is offloaded."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})
