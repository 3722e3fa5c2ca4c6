"""Which models and calls the shared decoder computes exactly as transformers would. Each check returns why not."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qlinear import private_names
from qlinear.kernels.layout import KERNEL_DTYPES
from qlinear.layers.linear import QuantLinear

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
HOMES = {f"transformers.models.{name}.modeling_{name}" for name in ARCHITECTURES}
PLAIN_TYPES = (QuantLinear, nn.Linear, nn.Embedding, nn.ModuleList)
USUAL_SETTINGS = {"output_attentions": False, "output_hidden_states": False, "use_cache": True, "return_dict": True}
ALTERNATIVE = "cache_implementation='static' lets transformers compile it instead"


def architecture_obstacle(model: Any) -> str | None:
    if type(model).__module__ not in HOMES or not type(model).__name__.endswith("ForCausalLM"):
        return f"{type(model).__name__} is not a Llama, Mistral, Qwen2 or Qwen3 causal model; {ALTERNATIVE}"
    return None


def modules_obstacle(model: Any) -> str | None:
    for name, module in list(model.named_modules())[1:]:
        is_known = type(module) in PLAIN_TYPES or type(module).__module__ == type(model).__module__
        if not is_known and not name.endswith("act_fn"):
            return f"{name} is a {type(module).__module__}.{type(module).__name__}; merge any adapter into the model"
        if any("forward" in vars(one) for one in (module, *private_names.hub_kernels(module))):
            return f"{name} has a forward of its own, as hub kernels and offloading add"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if not all(map(_records_outputs, hooks)):
            return f"{name} has a hook, as offloading and sharding add; keep the model whole, on one GPU"
    if model.model.rotary_emb.rope_type in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length, which a graph cannot follow"
    if cause := _attention_obstacle([layer.self_attn for layer in model.model.layers], model.config):
        return cause
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) > 1 or model.device.type not in ("cuda", "cpu"):
        return f"it is on {' and '.join(sorted(map(str, devices)))}; move it to one CUDA GPU"
    dtypes = {tensor.dtype for name, tensor in model.named_parameters() if not name.endswith(".bias")}
    if len(dtypes) > 1 or (model.device.type == "cuda" and not dtypes <= set(KERNEL_DTYPES)):
        return f"it is in {' and '.join(sorted(map(str, dtypes)))}; cast it to bfloat16 or float16"
    return None


def _attention_obstacle(attentions: list[Any], config: Any) -> str | None:
    if [one.layer_idx for one in attentions[: config.num_hidden_layers]] != list(range(config.num_hidden_layers)):
        return "its layers are not numbered from 0 to num_hidden_layers"
    if not all(getattr(one, "is_causal", True) for one in (config, *attentions)):
        return "its attention is not causal"
    if any(one.training and one.attention_dropout for one in attentions):
        return "its attention has dropout; use model.eval()"
    windows = None, getattr(config, "sliding_window", None)
    if any(one.config is not config or getattr(one, "sliding_window", None) not in windows for one in attentions):
        return "its attention has other settings than the model's config"
    return None


def forward_obstacle(model: Any) -> str | None:
    """For a model whose forward the fast paths are about to stand in for."""
    if getattr(model.forward, "__func__", None) is not type(model).forward:
        return "its forward has been replaced, and would be passed over; call accelerate before wrapping it"
    return None


def _records_outputs(hook: Any) -> bool:
    """transformers leaves these behind once hidden states were asked for. They do nothing in other calls."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def fingerprint(model: Any) -> Hashable:
    """Changes whenever something that was merged or captured may have."""

    def of_tensor(tensor: Tensor | None) -> Hashable:
        return tensor is not None and (tensor.data_ptr(), tensor.is_inference() or tensor._version)

    def of_module(module: nn.Module) -> tuple[Any, ...]:
        own = vars(module)
        hooks = len(own["_forward_hooks"]), len(own["_forward_pre_hooks"])
        kernels = ["forward" in vars(one) for one in private_names.hub_kernels(module)]
        dropout = own["training"] and bool(own.get("attention_dropout"))
        settings = [
            value if isinstance(value, int | float | str) else id(value)
            for name, value in own.items()
            if name[0] != "_" and name != "training"
        ]
        tensors = (*own["_parameters"].values(), *own["_buffers"].values())
        return id(module), type(module), hooks, dropout, own.get("_plan"), *kernels, *settings, *map(of_tensor, tensors)

    _, *parts = model.modules()  # the model's own hooks run before the fast paths
    return id(model.config), *map(of_module, parts)


def call_obstacle(
    model: Any, inputs: Tensor, mask: Any, positions: Any, cache: Any, others: dict[str, Any]
) -> str | None:
    """`others` are the keywords that the decoder does not take."""
    if torch.is_grad_enabled() or model.training:
        return "it may need gradients; use model.eval() and torch.no_grad()"
    if torch.is_autocast_enabled(inputs.device.type):
        return "autocast is on"
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "a global module hook is registered"
    for name, usual in USUAL_SETTINGS.items():
        if others.get(name) is None and bool(getattr(model.config, name, usual)) != usual:
            return f"the config sets {name}"
    for name, value in others.items():
        if value is not None and value is not (name in ("use_cache", "return_dict")):
            return f"it sets {name}"
    layer_types = {type(layer) for layer in getattr(cache, "layers", ())}
    if type(cache) is not DynamicCache or cache.offloading or layer_types - {DynamicLayer, DynamicSlidingWindowLayer}:
        return "it does not use the default cache; leave cache_implementation unset"
    if "update" in vars(cache) or any("update" in vars(layer) for layer in cache.layers):
        return "its cache's update has been replaced"
    if len(cache.layers) != model.config.num_hidden_layers:
        return "its cache was made without the model's config; use DynamicCache(config=model.config)"
    length = cache.get_seq_length() + inputs.shape[1]
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(inputs), length)):
        return "its attention mask is not [batch, length]"
    windows = {layer.sliding_window for layer in cache.layers if layer.is_sliding}
    if length >= (window := min(windows | {getattr(model.config, "sliding_window", None) or length + 1})):
        return f"it has reached the sliding window of {window} tokens"
    if inputs.shape[1] > 1 and positions is not None and "flash" in private_names.attention_name(model.config):
        is_packed = (mask is None or mask.all()) and (positions.diff() != 1).any()
        return "its positions pack several sequences into a row" if is_packed else None
    return None
