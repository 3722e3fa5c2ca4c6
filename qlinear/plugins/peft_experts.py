"""LoRA on quantized experts. PEFT adapts a stack by adding to the whole parameter, which here does not exist, so its
wrapper keeps the adapter's tensors and names, and hands the low-rank factors to the experts instead."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from qlinear.layers.dispatch import hook_of
from qlinear.layers.experts import DOWN, GATED, UNGATED, QuantExperts, Update
from qlinear.layers.linear import QuantLinear
from qlinear.layers.weight_view import READ_ONLY
from qlinear.models.stacks import Stacking, slices_of

LAYERS_IN = {"gate_up_proj": GATED, "up_proj": UNGATED, "down_proj": DOWN}


@contextmanager
def posing_as_stacks(model: nn.Module, adaptable: bool) -> Iterator[None]:
    """Shows PEFT the experts as the float model has them, so that either model loads the other's adapters."""
    blocks = {
        block: (block._modules, block.expert_names, _stand_ins(block))
        for block in model.modules()
        if isinstance(block, QuantExperts)
    }
    for block, (children, experts, stacks) in blocks.items():
        for name in experts:  # as PEFT would, if it saw them
            block.get_submodule(name).requires_grad_(False)
        block._modules, block.expert_names = {name: one for name, one in children.items() if name not in experts}, ()
        vars(block).update(is_transposed=_stacking(block).is_transposed and _stacking(block).is_declared)
        block._parameters.update(stacks if adaptable else {})
    try:
        yield
    finally:
        for block, (children, experts, stacks) in blocks.items():
            children.update(block._modules)
            block._modules, block.expert_names = children, experts
            for name in stacks:
                block._parameters.pop(name, None)
        wrappers: list[Any] = [one for one in model.modules() if isinstance(one, lora.ParamWrapper)]
        for wrapper in wrappers:
            if wrapped := blocks.get(wrapper.get_base_layer()):
                wrapper.__class__, wrapper.stack_shape = ParamWrapper, wrapped[2][wrapper.parameter_name].shape


def _stacking(block: Any) -> Stacking:
    return block.stacking or Stacking(is_transposed=False, is_concatenated=True)


def _stand_ins(block: QuantExperts) -> dict[str, nn.Parameter]:
    """Of the stacks' shapes, with one element each."""
    expert: Any = block.get_submodule(block.expert_names[0])
    stacks = {}
    for stack in ("gate_up_proj" if block.recipe.is_gated else "up_proj", "down_proj"):
        weight = getattr(expert, LAYERS_IN[stack][0]).weight
        sizes = [len(LAYERS_IN[stack]) * weight.shape[0], weight.shape[1]]
        shape = block.num_experts, *(sizes[::-1] if _stacking(block).is_transposed else sizes)
        device = getattr(hook_of(expert.down_proj), "execution_device", None) or weight.device
        stacks[stack] = nn.Parameter(torch.zeros((), dtype=weight.dtype, device=device).expand(shape), False)
    return stacks


class ParamWrapper(lora.ParamWrapper):  # type: ignore[misc]  # PEFT knows it by this name
    stack_shape: torch.Size

    def get_param(self) -> Tensor:
        """For its shape, its type and its device."""
        if (posed := self.get_base_layer()._parameters.get(self.parameter_name)) is not None:
            return posed  # type: ignore[no-any-return]
        return next(self.lora_A.parameters()).new_empty(()).expand(self.stack_shape)  # type: ignore[no-any-return]

    def forward(self, *arguments: Any, updates: Iterable[Update] = (), **keywords: Any) -> Any:
        if keywords.pop("adapter_names", None):
            raise ValueError("PEFT's adapters on experts take no mixed batch; leave out adapter_names")
        names = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.lora_A]
        own = [Update(LAYERS_IN[self.parameter_name], functools.partial(self._terms, name)) for name in names]
        return self.base_layer(*arguments, updates=[*updates, *own], **keywords)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Only for merge_and_unload, which has made the experts' layers float."""
        block: Any = self.get_base_layer()
        for adapter in filter(
            self.lora_A.__contains__, self.active_adapters if adapter_names is None else adapter_names
        ):
            if any(isinstance(layer, QuantLinear) for layer in block.layers().values()):
                raise RuntimeError(READ_ONLY)
            if not (change := self.get_delta_weight(adapter)).isfinite().all() and safe_merge:
                raise ValueError(f"the adapter {adapter} holds NaN or infinity")
            for name, _, part in slices_of(_stacking(block), self.parameter_name, change.view(self.stack_shape)):
                block.get_submodule(name).weight.add_(part)

    def _terms(self, adapter: str, rows: Tensor, experts: Tensor) -> Sequence[Tensor]:
        """Every row meets all the experts' factors, and keeps its own's. So the host need not know the routing."""
        left, right, scaling = self.get_delta_factors(adapter)
        stacking = _stacking(self.get_base_layer())
        first, second = (left.mT, right.mT) if stacking.is_transposed else (right, left)
        chosen = experts[:, None] == torch.arange(len(first), device=experts.device)
        low = torch.einsum("pk,erk->per", rows.to(first.dtype), first).where(chosen[..., None], 0)
        terms = (torch.einsum("per,enr->pn", low, second) * scaling).to(rows.dtype)
        return stacking.halves(terms, 1) if self.parameter_name == "gate_up_proj" else [terms]
