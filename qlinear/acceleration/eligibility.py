"""Which models and calls the fast paths serve. Each check returns why not."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, cache_utils

from qlinear import private_names
from qlinear.acceleration.caches import is_filled, is_recurrent, window_of
from qlinear.acceleration.calls import POSITIONS, Call
from qlinear.acceleration.snapshot import LIVE_FIELDS, modules_of
from qlinear.kernels.layout import KERNEL_DTYPES

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # transformers' newer one, and its older two
CACHE_LAYERS = {
    getattr(cache_utils, name, None)
    for name in (
        *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
        *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    )
}
WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
USUAL_SETTINGS = {"output_attentions": False, "output_hidden_states": False, "use_cache": True, "return_dict": True}


def cache_keyword(model: nn.Module) -> str | None:
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)


def model_obstacle(model: Any) -> str | None:
    """What no later change removes."""
    generates = isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)
    if not generates or model.config.is_encoder_decoder or cache_keyword(model) is None:
        return f"{type(model).__name__} is not a transformers decoder that generates with a cache"
    if getattr(model.forward, "__func__", None) is not type(model).forward:
        return "its forward has been replaced, and would be passed over; call accelerate before wrapping it"
    return None


def placement_obstacle(model: Any) -> str | None:
    members = (own for one in modules_of(model) for own in (one._parameters, one._buffers))
    devices = {tensor.device for own in members for tensor in own.values() if tensor is not None}
    if len(devices) > 1 or model.device.type not in ("cuda", "cpu"):
        return f"it is on {' and '.join(sorted(map(str, devices)))}; move it to one CUDA GPU"
    if model.device.type == "cuda" and model.dtype not in KERNEL_DTYPES:
        return f"it is in {model.dtype}; cast it to bfloat16 or float16"
    return None


def call_obstacle(model: Any, call: Call, past: int) -> str | None:
    if torch.is_grad_enabled() or model.training:
        return "it may need gradients; use model.eval() and torch.no_grad()"
    if torch.is_autocast_enabled(call.device.type):
        return "autocast is on"
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "a global module hook is registered"
    for name, usual in USUAL_SETTINGS.items():
        if bool(call.settings.get(name, getattr(model.config, name, usual))) != usual:
            return f"{'it' if name in call.settings else 'the config'} sets {name}"
    for name, value in call.carried.items():
        if name in ("labels", "logits_to_keep") or (call.length == 1 and not isinstance(value, Tensor)):
            return f"it sets {name}"
    mask = call.mask
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (call.batch, past + call.length)):
        return "its attention mask is not [batch, length]"
    if POSITIONS not in call.inputs and any(hasattr(model.base_model, name) for name in LIVE_FIELDS):
        return "its positions depend on an earlier prompt; pass position_ids"
    return None


def cache_obstacle(model: Any, cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading:
        return "it does not use the default cache; leave cache_implementation unset"
    if not cache.layers:
        return "its cache was made without the model's config; use DynamicCache(config=model.config)"
    if strange := {type(layer) for layer in cache.layers} - CACHE_LAYERS:
        return f"its cache has layers of type {strange.pop().__name__}"
    if "update" in vars(cache) or any("update" in vars(layer) for layer in cache.layers):
        return "its cache's update has been replaced"
    return None


def step_obstacle(model: Any) -> str | None:
    """spans.py knows the ways in which transformers' decoders go wrong on buffers. Others must vouch for themselves."""
    if type(model).__module__.startswith("transformers.models.") or private_names.takes_static_cache(model):
        return None
    return f"{type(model).__name__} does not declare that it works with a static cache"


def masked_windows(model: Any) -> list[int | None]:
    """For each layer of the cache, the window that the model's own mask keeps to. Buffers hold older tokens too."""
    homes = {type(module).__module__ for module in modules_of(model)}
    has_masks = any(name in vars(sys.modules[home]) for home in homes for name in WINDOW_MASKS)
    return [window_of(layer) if has_masks else None for layer in DynamicCache(config=model.config).layers]


def past_tokens(call: Call) -> int:
    """A cache of only recurrent layers does not count them, and needs no count."""
    for layer in call.cache.layers:
        if is_filled(layer):
            return int(layer.get_seq_length())
    has_mask = isinstance(call.mask, Tensor) and call.mask.ndim == 2
    return max(0, call.mask.shape[1] - call.length) if has_mask and is_recurrent(call.cache) else 0  # type: ignore[union-attr]
