"""Puts a QuantExperts in the place of transformers' stacked experts, computing what they did."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qlinear import private_names
from qlinear.kernels.experts import ACTIVATIONS, Gate
from qlinear.layers.dispatch import hook_like, hook_of
from qlinear.layers.experts import QuantExperts, Recipe
from qlinear.models.stacks import LLAMA4, Stacking, expert_linears, stacking_of


def replace_experts(model: nn.Module, name: str, layers: Mapping[str, nn.Module] | None = None) -> QuantExperts:
    """Without `layers`, it gets float ones that share the stacks' memory."""
    stacked = model.get_submodule(name)
    own = OwnGate(stacked)
    finish = own.finish if getattr(stacked, "has_post_expert_norm", False) else None
    recipe = Recipe(_equal_gate(own) or own, own.is_gated, own.stacking == LLAMA4, finish)
    experts = QuantExperts(expert_linears(stacked) if layers is None else layers, recipe)
    experts.stacking = own.stacking
    experts._modules.update(stacked._modules)  # such as a norm, under the name that files give it
    own.shell._modules = experts._modules
    if own.stacking == LLAMA4:
        parent = name.rpartition(".")[0]
        _replace(model, parent, Llama4Block(model.get_submodule(parent)))
    _replace(model, name, experts)
    return experts


def replaced_with(model: nn.Module, name: str) -> list[str]:
    """The modules that `replace_experts` would take out of the model."""
    return [name, *([name.rpartition(".")[0]] if stacking_of(model.get_submodule(name)) == LLAMA4 else [])]


def _replace(model: nn.Module, name: str, new: nn.Module) -> None:
    old = model.get_submodule(name)
    if hook := hook_of(old):
        hook_like(new, hook, offload=False)
    model.set_submodule(name, new.train(old.training))


class OwnGate:
    """The model's own code between and after the projections, run on a copy of its module that has no weights."""

    def __init__(self, stacked: Any) -> None:
        self.stacking: Stacking = stacking_of(stacked)  # type: ignore[assignment]
        self.is_gated = "gate_up_proj" in stacked._parameters
        self.shell: Any = object.__new__(type(stacked))
        holds_weights = ("forward", "_old_forward", "_hf_hook")
        vars(self.shell).update({key: value for key, value in vars(stacked).items() if key not in holds_weights})
        self.shell._parameters = {}

    def __call__(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None or self.stacking == LLAMA4:
            return self.shell.act_fn(gate) * (1 if up is None else up)  # type: ignore[no-any-return]
        joined = torch.cat([gate, up], -1) if self.stacking.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
        return private_names.expert_gate(self.shell)(joined)  # type: ignore[no-any-return]

    def finish(self, y: Tensor, experts: Tensor) -> Tensor:
        return private_names.post_expert_norm(self.shell, y, experts)

    def __repr__(self) -> str:
        return f"the gate of {type(self.shell).__name__}"


def _equal_gate(own: OwnGate) -> Gate | None:
    """The kernels' gate that computes the same, found by trying the module's own numbers as its limit and alpha."""
    shell = own.shell
    if isinstance(activation := getattr(shell, "act_fn", None), nn.Module) and activation.state_dict():
        return None
    sizes = [*(step / 4 for step in range(49)), *(2.0**power for power in range(4, 17))]
    values = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float32, device="cpu")
    probe = [values.expand(len(values), -1), values[:, None].expand(-1, len(values))][: 1 + own.is_gated]
    try:
        wanted = own(*(one.clone() for one in probe)).cpu()
    except (RuntimeError, NotImplementedError):  # it needs tensors of its own, or the real width
        return None

    numbers = [
        value for key, value in vars(shell).items() if ("limit" in key or "alpha" in key) and _is_positive(value)
    ]
    for activation, limit, alpha, offset in itertools.product(ACTIVATIONS, [math.inf, *numbers], [1, *numbers], (0, 1)):
        if alpha == 1 or activation == "silu":
            gate = Gate(activation, limit, alpha, offset)
            if _agree(gate, wanted, probe):
                return gate
    return None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _agree(gate: Callable[..., Tensor], wanted: Tensor, probe: list[Tensor]) -> bool:
    """To float32's rounding, which is far below what separates the two forms of GELU."""
    found, factor = gate(*probe), 1 + probe[-1].abs() * (len(probe) > 1)
    return found.shape == wanted.shape and bool(((found - wanted).abs() <= 2e-6 * (wanted.abs() + factor)).all())


class Llama4Block(nn.Module):
    """Llama 4's own block hands every token to every expert, scaled by zero for those that it did not choose."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.top_k, self.hidden_dim, self.num_experts = block.top_k, block.hidden_dim, block.num_experts
        self.experts, self.router, self.shared_expert = block.experts, block.router, block.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, index = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, index, weights), logits
