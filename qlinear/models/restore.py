"""Turns quantized layers back into the float modules that they replaced."""

from typing import Any

import torch
from torch import nn

from qlinear.layers.dispatch import hook_like, hook_of, weights_present
from qlinear.layers.experts import QuantExperts
from qlinear.layers.floats import is_conv1d
from qlinear.layers.linear import QuantLinear
from qlinear.models.experts import Llama4Block
from qlinear.models.stacks import linear_from, slices_of, stacked_parameters, stacking_of


def float_linear(layer: QuantLinear, dtype: torch.dtype | None = None) -> nn.Linear:
    """Of the type that the layer was last cast to, by default. Its activations are not quantized."""
    with weights_present(layer):
        weight = layer.dequantize().to(dtype or layer.weight.dtype)
        linear = linear_from(weight, None if layer.bias is None else layer.bias.to(weight.dtype, copy=True))
    return _placed_like(layer, linear)  # type: ignore[no-any-return]


def expand_layers(module: nn.Module, dtype: torch.dtype | None = None) -> None:
    """One at a time, so that each is freed as its floats are made."""
    made: dict[int, nn.Linear] = {}  # a shared layer stays shared
    for name in [name for name, one in module.named_modules(remove_duplicate=False) if isinstance(one, QuantLinear)]:
        layer: Any = module.get_submodule(name)
        made[id(layer)] = made.get(id(layer)) or float_linear(layer, dtype)
        module.set_submodule(name, made[id(layer)])


def restore_classes(model: nn.Module, twin: nn.Module) -> None:
    """Gives expanded layers the classes, and so the tensors, of `twin`: the model as its config builds it."""
    originals = dict(twin.named_modules(remove_duplicate=False))
    for name in [name for name, _ in model.named_modules(remove_duplicate=False) if name in originals][::-1]:
        module, original = model.get_submodule(name), originals[name]
        if type(module) is nn.Linear and is_conv1d(original):
            with weights_present(module):
                original.weight = nn.Parameter(module.weight.T.contiguous(), module.weight.requires_grad)
                original.bias = module.bias
        elif isinstance(module, QuantExperts) and all(type(one) is nn.Linear for one in module.layers().values()):
            _restack(module, original)
        elif isinstance(module, Llama4Block) and not isinstance(module.experts, QuantExperts):
            original._modules = module._modules
        else:
            continue
        model.set_submodule(name, _placed_like(module, original))


def _restack(block: QuantExperts, original: Any) -> None:
    layers, first = block.layers(), block.get_submodule("0.down_proj")
    with weights_present(first):
        like = first.get_parameter("weight")
    for role, outline in stacked_parameters(original).items():
        stack = like.new_empty(outline.shape)
        for name, kind, part in slices_of(stacking_of(original), role, stack):
            with weights_present(layers[name]):
                part.copy_(layers[name].get_parameter(kind))
        setattr(original, role, nn.Parameter(stack, like.requires_grad))
    original._modules.update({name: one for name, one in block._modules.items() if name not in block.expert_names})


def _placed_like(old: nn.Module, new: Any) -> Any:
    if hook := hook_of(old):
        hook_like(new, hook, hook.offload)
    return new.train(old.training)
