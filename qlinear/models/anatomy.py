"""Finds the parts of a model that decide what is quantized by default: its blocks, its routers and its ties."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from qlinear.layers.floats import linear_base
from qlinear.layers.linear import QuantLinear

TOP_K = ("top_k", "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
GATES = ("gate", "shared_expert_gate")
TOWER = re.compile("vision|visual|image|audio|speech|codec|vq")
HEAD = re.compile("head|classifier|score|pooler|projector|connector|merger|resampler|qformer")  # or a tower's bridge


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
    """The names of a transformers model's lists of blocks, with the decoder's largest first.

    Those of a model that generates lie in its decoder, and in an encoder of text or speech.
    """
    parts = [model]
    if model.can_generate() and _blocks_within(model.get_decoder()):
        parts = [model.get_decoder()]
        if model.config.is_encoder_decoder and getattr(model.get_encoder(), "main_input_name", "") != "pixel_values":
            parts.append(model.get_encoder())
    lists = [blocks for part in parts for blocks in _blocks_within(part)] or _blocks_within(model, towers=True)
    names = {module: name for name, module in model.named_modules()}
    return list(dict.fromkeys(names[blocks] for blocks in lists))


def _blocks_within(part: nn.Module | None, towers: bool = False) -> list[nn.Module]:
    """From the largest to the smallest."""
    lists = [
        module
        for name, module in (part.named_modules() if part is not None else ())
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and not (HEAD.search(name) or (TOWER.search(name) and not towers))
        and any(_is_layer(inner) for block in module.children() for inner in block.modules() if inner is not block)
    ]
    return sorted(lists, key=lambda blocks: -sum(one.numel() for one in (*blocks.parameters(), *blocks.buffers())))


def _is_layer(module: nn.Module) -> bool:
    return bool(linear_base(module)) or isinstance(module, QuantLinear)


def is_outside(name: str, blocks: list[str]) -> bool:
    """Where a model has no list of blocks, only a layer's name can tell."""
    if blocks:
        return not any(name.startswith(f"{prefix}.") for prefix in blocks)
    return bool(HEAD.search(name) or TOWER.search(name))


def is_router(model: nn.Module, name: str) -> bool:
    """Whether the layer is, or lies within, a module that weighs experts. A "gate" is one only beside them."""
    parts = name.split(".")
    gate_owners = (".".join(parts[:index]) for index, part in enumerate(parts) if part in GATES)
    return "router" in parts or any(_has_experts(model.get_submodule(owner)) for owner in gate_owners)


def is_indexer(name: str) -> bool:
    """Whether the layer helps to pick the tokens that sparse attention sees."""
    return "indexer" in name.split(".")


def top_k_of(model: Any, experts: str) -> int:
    """How many of these experts a token chooses, as their block, its router or the config says; or else 1."""
    block = model.get_submodule(experts.rpartition(".")[0])
    values = (
        getattr(one, key, None) for one in (block, *block.children(), model.config.get_text_config()) for key in TOP_K
    )
    return next((value for value in values if isinstance(value, int)), 1)


def _has_experts(module: nn.Module) -> bool:
    return "moe" in type(module).__name__.lower() or any("expert" in child for child in module._modules)


def tied_weights(model: Any) -> dict[str, str]:
    """As a transformers model declares them, which holds before it is loaded and while it is offloaded."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {})
