"""Turns transformers' stacked MoE experts into one linear layer per expert and projection."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qlinear import private_names
from qlinear.layers.dispatch import refresh_forward

STACKS = ("gate_up_proj", "up_proj", "down_proj")  # [experts, rows, columns]; each may have a "_bias" beside it


def is_stacked_experts(module: Any) -> bool:
    """Whether the module follows transformers' experts interface, which tells us what its forward computes."""
    weight = module._parameters.get("down_proj")
    return getattr(weight, "ndim", 0) == 3 and hasattr(module, "has_gate") and bool(private_names.expert_gate(module))


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    parameters = module.named_parameters(recurse=False)
    return {name: parameter for name, parameter in parameters if name.removesuffix("_bias") in STACKS}


def slices_of(module: Any, name: str, stack: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """The layer ("3.up_proj"), the role ("weight" or "bias") and the values of each slice of a stacked parameter."""
    projection, role = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
    for index, values in enumerate(stack.detach()):
        values = values.T if role == "weight" and module.is_transposed else values
        if projection == "gate_up_proj":
            gate, up = values.chunk(2) if module.is_concatenated else (values[0::2], values[1::2])
            yield f"{index}.gate_proj", role, gate
            yield f"{index}.up_proj", role, up
        else:
            yield f"{index}.{projection}", role, values


def expert_names(module: Any) -> list[str]:
    """Of the layers that the stacks would become."""
    projections = ["gate_proj"] * ("gate_up_proj" in module._parameters) + ["up_proj", "down_proj"]
    return [f"{index}.{projection}" for index in range(len(module.down_proj)) for projection in projections]


def expert_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Linear layers that share the module's memory, by the names that `unstack` gives them."""
    tensors: dict[str, dict[str, Tensor]] = {}
    for name, stack in stacked_parameters(module).items():
        for layer, role, values in slices_of(module, name, stack):
            tensors.setdefault(layer, {})[role] = values
    return {layer: linear_from(**roles) for layer, roles in tensors.items()}


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    linear.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return linear


def own_copy(linear: Any) -> nn.Linear:
    """An expert that stays float, without its hold on the whole stack."""
    tensors = linear.named_parameters()
    return linear_from(**{role: one.detach().clone(memory_format=torch.contiguous_format) for role, one in tensors})


def unstack(module: Any, layers: Mapping[str, nn.Module]) -> None:
    """Replaces the module's stacked parameters with `layers`. It inherits from its class, for the activation."""
    for name in stacked_parameters(module):
        delattr(module, name)
    for name, layer in layers.items():
        index, projection = name.split(".")
        if index not in module._modules:
            module.add_module(index, nn.Module().train(module.training))
        module.get_submodule(index).add_module(projection, layer.train(module.training))
    module.__class__ = _unstacked_class(module.__class__)
    refresh_forward(module)
    private_names.mark_initialized(module)  # or transformers would look for the parameters


def is_unstacked_experts(module: nn.Module) -> bool:
    return "0" in module._modules and bool(private_names.expert_gate(module))


@functools.cache
def _unstacked_class(stacked: Any) -> type[nn.Module]:
    """A forward set on the module itself would be a reference cycle, and keep the weights after `del model`."""

    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        return _blank, (stacked,), module.__getstate__()

    return type(stacked.__name__, (stacked,), {"forward": _forward, "__reduce_ex__": reduce})


def _blank(stacked: Any) -> nn.Module:
    return object.__new__(_unstacked_class(stacked))


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sorts the tokens by expert, so that each expert runs once, and the host waits once for the counts."""
    (tokens, top_k), experts = top_k_index.shape, module.num_experts
    if tokens == 0:
        return hidden_states.clone()
    choices, order = top_k_index.flatten().sort(stable=True)
    outputs = []
    for index, x in enumerate(hidden_states[order // top_k].split(choices.bincount().tolist())):
        if index >= experts:  # how a router says "none"
            outputs.append(torch.zeros_like(x))
        elif len(x):
            expert = module._modules[str(index)]
            outputs.append(expert.down_proj(_activate(module, expert, x)))
    y = private_names.post_expert_norm(module, torch.cat(outputs), choices.clamp(max=experts - 1))
    y = y[order.argsort()].view(tokens, top_k, -1)
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _activate(module: Any, expert: Any, x: Tensor) -> Any:
    if not module.has_gate:
        return module.act_fn(expert.up_proj(x))
    halves = [expert.gate_proj(x), expert.up_proj(x)]
    joined = torch.cat(halves, -1) if module.is_concatenated else torch.stack(halves, -1).flatten(-2)
    return private_names.expert_gate(module)(joined)
