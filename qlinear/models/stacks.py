"""transformers' stacked MoE experts, seen as one linear layer for each expert and projection."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qlinear import private_names

STACKS = ("gate_up_proj", "up_proj", "down_proj")  # [experts, rows, columns]; each may have a "_bias" beside it


class Stacking(NamedTuple):
    is_transposed: bool  # [experts, K, N]
    is_concatenated: bool  # or else the gate's and the up projection's rows alternate
    is_declared: bool = True  # whether the module says so itself, through transformers' experts interface

    def halves(self, joined: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Views of the gate's and the up projection's part."""
        return joined.chunk(2, dim) if self.is_concatenated else joined.unflatten(dim, (-1, 2)).unbind(dim + 1)

    def joined(self, parts: list[Tensor], count: int) -> Tensor:
        """[count, rows, ...], from each expert's one part, or its gate's and its up projection's."""
        stack = torch.stack(parts).unflatten(0, (count, -1))
        return (stack if self.is_concatenated else stack.transpose(1, 2)).flatten(1, 2)  # type: ignore[no-any-return]


LLAMA4 = Stacking(is_transposed=True, is_concatenated=True, is_declared=False)


def stacking_of(module: Any) -> Stacking | None:
    """None unless we know what the module's forward computes."""
    if getattr(module._parameters.get("down_proj"), "ndim", 0) != 3:
        return None
    if hasattr(module, "has_gate") and private_names.expert_gate(module):
        return Stacking(module.is_transposed, module.is_concatenated)
    return LLAMA4 if type(module).__name__ == "Llama4TextExperts" else None


def is_stacked_experts(module: nn.Module) -> bool:
    return stacking_of(module) is not None


def stacked_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    parameters = module.named_parameters(recurse=False)
    return {name: parameter for name, parameter in parameters if name.removesuffix("_bias") in STACKS}


def slices_of(stacking: Any, name: str, stack: Tensor) -> Iterator[tuple[str, str, Tensor]]:
    """The layer ("3.up_proj"), the role ("weight" or "bias") and the values of each slice of a stacked parameter."""
    projection, role = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
    for index, values in enumerate(stack.detach()):
        values = values.T if role == "weight" and stacking.is_transposed else values
        if projection == "gate_up_proj":
            gate, up = stacking.halves(values, 0)
            yield f"{index}.gate_proj", role, gate
            yield f"{index}.up_proj", role, up
        else:
            yield f"{index}.{projection}", role, values


def expert_names(module: Any) -> list[str]:
    """Of the layers that the stacks would become."""
    projections = ["gate_proj"] * ("gate_up_proj" in module._parameters) + ["up_proj", "down_proj"]
    return [f"{index}.{projection}" for index in range(len(module.down_proj)) for projection in projections]


def expert_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """Linear layers that share the module's memory."""
    tensors: dict[str, dict[str, Tensor]] = {}
    for name, stack in stacked_parameters(module).items():
        for layer, role, values in slices_of(stacking_of(module), name, stack):
            tensors.setdefault(layer, {})[role] = values
    return {layer: linear_from(**tensors[layer]) for layer in expert_names(module)}


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    linear.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return linear


def own_copy(linear: Any) -> nn.Linear:
    """An expert that stays float, without its hold on the whole stack."""
    tensors = linear.named_parameters()
    return linear_from(**{role: one.detach().clone(memory_format=torch.contiguous_format) for role, one in tensors})
