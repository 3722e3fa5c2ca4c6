"""Which models and calls the shared decoder computes exactly as transformers would. Each check returns why not."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qlinear.layer import KERNEL_DTYPES, QuantLinear

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
HOMES = {f"transformers.models.{name}.modeling_{name}" for name in ARCHITECTURES}
PLAIN_TYPES = (QuantLinear, nn.Linear, nn.Embedding, nn.ModuleList)
ALTERNATIVE = "cache_implementation='static' lets transformers compile it instead"


def model_obstacle(model: Any) -> str | None:
    if type(model).__module__ not in HOMES or not type(model).__name__.endswith("ForCausalLM"):
        return f"{type(model).__name__} is not a Llama, Mistral, Qwen2 or Qwen3 causal model; {ALTERNATIVE}"
    if model.model.rotary_emb.rope_type in ("dynamic", "longrope"):
        return "its rotary embedding changes with the length, which a graph cannot follow"
    if not getattr(model.config, "is_causal", True):
        return "its attention is not causal"
    for name, module in list(model.named_modules())[1:]:
        if type(module) not in PLAIN_TYPES and type(module).__module__ not in HOMES and not name.endswith("act_fn"):
            return f"{name} is a {type(module).__module__}.{type(module).__name__}; merge any adapter into the model"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module) or not all(map(_records_outputs, hooks)):
            return f"{name} has a hook, as offloading and sharding add; keep the model whole, on one GPU"
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if len(devices) > 1 or model.device.type not in ("cuda", "cpu"):
        return f"it is on {' and '.join(sorted(map(str, devices)))}; move it to one CUDA GPU"
    dtypes = {tensor.dtype for name, tensor in model.named_parameters() if not name.endswith(".bias")}
    if len(dtypes) > 1 or (model.device.type == "cuda" and not dtypes <= set(KERNEL_DTYPES)):
        return f"it is in {' and '.join(sorted(map(str, dtypes)))}; cast it to bfloat16 or float16"
    return None


def forward_obstacle(model: Any, forward: Any) -> str | None:
    """`forward` is what the fast paths would stand in for."""
    if getattr(forward, "__func__", None) is not type(model).forward:
        return "its forward has been replaced, and would be passed over; call accelerate before wrapping it"
    return None


def _records_outputs(hook: Any) -> bool:
    """transformers leaves these behind once hidden states were asked for. They do nothing in other calls."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def fingerprint(model: nn.Module) -> Hashable:
    """Changes whenever something that was merged or captured may have."""

    def of_tensor(tensor: Tensor | None) -> Hashable:
        return tensor is not None and (tensor.data_ptr(), tensor.is_inference() or tensor._version)

    def of_module(module: nn.Module) -> Hashable:
        own = vars(module)
        hooks = len(own["_forward_hooks"]), len(own["_forward_pre_hooks"]), "forward" in own
        tensors = (*own["_parameters"].values(), *own["_buffers"].values())
        return id(module), hooks, own.get("_plan"), *map(of_tensor, tensors)

    return tuple(map(of_module, model.modules()))


def call_obstacle(model: Any, inputs: Tensor, mask: Any, cache: Any, others: dict[str, Any]) -> str | None:
    """`others` are the keywords that the decoder does not take."""
    if torch.is_grad_enabled() or model.training:
        return "it may need gradients; use model.eval() and torch.no_grad()"
    if torch.is_autocast_enabled(inputs.device.type):
        return "autocast is on"
    for name, usual in (("output_attentions", False), ("output_hidden_states", False), ("use_cache", True)):
        if others.get(name) is None and bool(getattr(model.config, name, usual)) != usual:
            return f"the config sets {name}"
    for name, value in others.items():
        if value is not None and value is not (name in ("use_cache", "return_dict")):
            return f"it sets {name}"
    layer_types = {type(layer) for layer in getattr(cache, "layers", ())}
    if type(cache) is not DynamicCache or cache.offloading or layer_types - {DynamicLayer, DynamicSlidingWindowLayer}:
        return "it does not use the default cache; leave cache_implementation unset"
    if len(cache.layers) != model.config.num_hidden_layers:
        return "its cache was made without the model's config; use DynamicCache(config=model.config)"
    length = cache.get_seq_length() + inputs.shape[1]
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(inputs), length)):
        return "its attention mask is not [batch, length]"
    if length >= (getattr(model.config, "sliding_window", None) or length + 1):
        return f"it has reached the sliding window of {model.config.sliding_window} tokens"
    return None
