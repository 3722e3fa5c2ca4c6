"""Finds the scales of an FP8 KV cache, by watching what a block hands to its attention function."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from qlinear import private_names
from qlinear.number_types import Number

WATCHED = "qlinear_watched"
HEADROOM = 2  # for values beyond those of the calibration text. FP8 loses no precision by it


def require_watchable(model: Any) -> None:
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        raise ValueError(f"the keys and values of {type(model).__name__} cannot be watched, so leave out --kv-cache")
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise ValueError(f"{type(model).__name__} caches latents in place of keys and values, so leave out --kv-cache")


@contextmanager
def watching_attention(block: nn.Module, prefix: str, scales: dict[str, Tensor]) -> Iterator[None]:
    """Raises `scales`, by their names in the model, until they cover the rotated keys and the values that pass."""
    names = {module: name for name, module in block.named_modules(prefix=prefix)}
    configs = {id(one): one for module in names if (one := vars(module).get("config")) is not None}
    usual = {key: private_names.attention_name(config) for key, config in configs.items()}

    def attention(module: Any, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any, **options: Any) -> Any:
        for role, tensor in (("k_scale", keys), ("v_scale", values)):
            scale = (tensor.abs().max() * HEADROOM / Number.E4M3.high).clamp(min=torch.finfo(torch.float16).tiny)
            name, scale = f"{names[module]}.{role}", scale.float().cpu()[None]
            scales[name] = scale.maximum(scales.get(name, scale))
        home, is_sdpa = sys.modules[type(module).__module__], usual[id(module.config)] == "sdpa"
        return (sdpa_attention_forward if is_sdpa else home.eager_attention_forward)(
            module, queries, keys, values, *rest, **options
        )

    AttentionInterface.register(WATCHED, attention)
    try:
        for config in configs.values():
            private_names.set_implementations(config, WATCHED)
        yield
    finally:
        for key, config in configs.items():
            private_names.set_implementations(config, usual[key])
        AttentionInterface.register(WATCHED, sdpa_attention_forward)  # which lets go of the block
