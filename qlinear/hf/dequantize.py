"""`model.dequantize()`, and what is left to do once some layers of a transformers model are float again."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from qlinear import private_names
from qlinear.hf.config import remove_quantization_config
from qlinear.hf.portability import empty_twin
from qlinear.layers.linear import has_quantized_layers
from qlinear.layers.sharded import is_sharded
from qlinear.models.anatomy import transformers_models
from qlinear.models.restore import expand_layers, restore_classes


@torch.no_grad()
def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    if is_sharded(model):
        raise ValueError("a model that is sharded for tensor parallelism cannot be dequantized; load it in one process")
    if any(name.endswith(".base_layer") for name, _ in model.named_modules()):
        raise ValueError(
            "PEFT has wrapped this model's layers. Call merge_and_unload() or unload() first; or dequantize the model "
            "before it gets its adapter"
        )
    expand_layers(model, dtype)
    settle(model)
    if dtype is not None:
        _cast(model, dtype)
    return model


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As loading would. `to` would also round what must stay float32, such as the rotary frequencies."""
    twin, kept = empty_twin(model, dtype=dtype), private_names.kept_in_float32(model, dtype)
    wanted = {name: one.dtype for name, one in (*twin.named_parameters(), *twin.named_buffers())}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_floating_point():
            is_kept = any(fnmatchcase(name, f"*{pattern}*") for pattern in kept)
            tensor.data = tensor.to(torch.float32 if is_kept else wanted.get(name, dtype))


@torch.no_grad()
def settle(module: nn.Module) -> None:
    """A model with no quantized layer left becomes an ordinary one, and saves as one."""
    for _, model in transformers_models(module):
        restore_classes(model, _twin_with_its_configs(model))
        for part in () if has_quantized_layers(model) else model.modules():
            if hasattr(part, "hf_quantizer"):
                part.hf_quantizer.remove_quantization_config(part)
                remove_quantization_config(part.config)


def _twin_with_its_configs(model: Any) -> Any:
    """So that a later choice of an implementation reaches the modules that are taken from it."""
    twin = empty_twin(model)
    own = {type(one): one for part in model.modules() if isinstance(one := vars(part).get("config"), PreTrainedConfig)}
    for part in twin.modules():
        if type(vars(part).get("config")) in own:
            part.config = own[type(part.config)]
    return twin
