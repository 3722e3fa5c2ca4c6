"""One rank's part of a quantized layer or of a layer's experts, and what the ranks exchange around it."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from qlinear.kernels.layout import PackedWeight
from qlinear.layers.experts import QuantExperts
from qlinear.layers.gradients import differentiable_output
from qlinear.layers.linear import QuantLinear
from qlinear.scheme import Scheme

Step = Callable[..., Tensor]


class Ranks:
    """The processes that share a model. All hold the same loss, and so the same gradient of any whole tensor."""

    def __init__(self, mesh: Any) -> None:
        self.mesh, self.rank, self.size = mesh, mesh.get_local_rank(), mesh.size()

    def part_length(self, length: int) -> int:
        """As torch.chunk cuts, and so transformers. The last part may be shorter."""
        return -(-length // int(self.size))

    def part(self, length: int) -> slice:
        step = self.part_length(length)
        return slice(self.rank * step, min((self.rank + 1) * step, length))

    def holds(self, expert: Any) -> Any:
        return expert % self.size == self.rank

    def share(self, whole: Tensor) -> Tensor:
        """Marks an input from which each rank computes something else, so that their gradients are summed."""
        return _exchange(whole, _same, self._sum)

    def sum(self, term: Tensor) -> Tensor:
        return _exchange(term, self._sum, _same)

    def split(self, whole: Tensor) -> Tensor:
        length = whole.shape[-1]
        return _exchange(whole, self._split, lambda grad: self._gather(grad, length))

    def gather(self, part: Tensor, length: int) -> Tensor:
        return _exchange(part, lambda part: self._gather(part, length), self._split)

    def _sum(self, term: Tensor) -> Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.mesh.get_group())
        return total

    def _split(self, whole: Tensor) -> Tensor:
        return whole[..., self.part(whole.shape[-1])].contiguous()

    def _gather(self, part: Tensor, length: int) -> Tensor:
        part = pad(part, (0, self.part_length(length) - part.shape[-1])).contiguous()[None]
        parts = part.new_empty(self.size, *part.shape[1:])
        dist.all_gather_into_tensor(parts, part, group=self.mesh.get_group())
        return parts.movedim(0, -2).flatten(-2)[..., :length].contiguous()


@dataclass(frozen=True)
class Split:
    """How the layer called `name`, of [n, k] in all, is spread over the ranks."""

    name: str
    n: int
    k: int
    ranks: Ranks
    by_columns: bool  # of the weight, so that each rank computes a term of the output; or else by rows
    takes_part: bool  # whether the model hands it only this rank's part of the input
    gives_part: bool  # and whether it expects only this rank's part of the output


class ShardedLinear(QuantLinear):
    """Every rank must call it. Its sizes, its weight and its kernels are those of this rank's shard."""

    def __init__(
        self, packed: PackedWeight, scheme: Scheme, bias: Tensor | None, float_dtype: torch.dtype, split: Split
    ) -> None:
        """`bias` is the whole layer's."""
        if bias is not None and split.by_columns:
            bias = bias if split.ranks.rank == 0 else None  # so that the sum has it once
        elif bias is not None:
            bias = bias[split.ranks.part(split.n)]
        super().__init__(packed, scheme, bias, float_dtype)
        self.split = split

    def forward(self, x: Tensor) -> Tensor:
        split, ranks = self.split, self.split.ranks
        self._check_width(x)
        if split.by_columns:
            return ranks.sum(super().forward(x if split.takes_part else ranks.split(x)))
        y = super().forward(ranks.share(ranks.gather(x, split.k) if split.takes_part else x))
        return y if split.gives_part else ranks.gather(y, split.n)

    def extra_repr(self) -> str:
        split, ranks = self.split, self.split.ranks
        return f"{super().extra_repr()}, {'columns' if split.by_columns else 'rows'} {ranks.rank + 1} of {ranks.size}"

    def _check_width(self, x: Tensor) -> None:
        """Before splitting or gathering, which would hide a wrong one."""
        split = self.split
        part = split.ranks.part(split.k)
        width = part.stop - part.start if split.takes_part else split.k
        if x.shape[-1:] != (width,):
            raise ValueError(f"{split.name}: under this tp_plan the input must be [..., {width}], not {list(x.shape)}")


class ShardedExperts(QuantExperts):
    """Every `ranks.size`-th expert, whole, which is exact in every scheme. Every rank must call it."""

    def __init__(self, whole: QuantExperts, ranks: Ranks) -> None:
        own = {name: one for name, one in whole.layers().items() if ranks.holds(int(name.partition(".")[0]))}
        super().__init__(own, whole.recipe)
        for name in whole.expert_names:  # or the model's own gate would keep the other ranks' too
            delattr(whole, name)
        self._modules.update(whole._modules)
        self.ranks = ranks
        if finish := whole.recipe.finish:
            self.recipe = whole.recipe._replace(finish=lambda y, local: finish(y, local * ranks.size + ranks.rank))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        ranks = self.ranks
        x, weights = ranks.share(hidden_states), ranks.share(top_k_weights)
        if not self.expert_names:  # it must still join the others' backward
            return ranks.sum((x[:, :0].sum() + weights[:, :0].sum()).to(x.dtype).expand_as(x))
        local = (top_k_index // ranks.size).where(ranks.holds(top_k_index), -1)
        return ranks.sum(super().forward(x, local, weights))


def is_sharded(model: nn.Module) -> bool:
    """Whether this process holds only a part of the model, be it by qlinear's doing or by torch's."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(isinstance(parameter, dtensor) for parameter in model.parameters()) or any(
        isinstance(module, ShardedLinear | ShardedExperts) for module in model.modules()
    )


def _exchange(x: Tensor, forward: Step, backward: Step) -> Tensor:
    if torch.is_grad_enabled() and x.requires_grad:
        return _Exchange.apply(x, forward, backward)  # type: ignore[no-any-return]
    return forward(x)


def _same(x: Tensor) -> Tensor:
    return x


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Step, backward: Step) -> Tensor:
        ctx.step = backward
        return differentiable_output(forward(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.step(grad), None, None
