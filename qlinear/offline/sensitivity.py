"""How much an error in each layer's output changes its block's, for each token and each pair of rows.

Random gradients go back from the block's output, each in inverse proportion to its token's norm, since the next norm
divides by that. Their second moments are the Fisher information of the block's relative error.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qlinear.offline.streams import Stream, hidden_of
from qlinear.offline.watching import watching
from qlinear.quantize.moments import fast_products

MOST_ROWS = 8192  # that make up for each other, which bounds the Fisher matrices


@dataclass
class Sensitivity:
    tokens: dict[int, Tensor] = field(default_factory=dict)  # by batch: the gradients' squared norms
    fisher: list[Tensor] = field(default_factory=list)  # for each run of rows

    def add(self, batch: int, gradient: Tensor, input_norms: Tensor) -> None:
        gradient = gradient.reshape(len(input_norms), -1)
        self.tokens[batch] = gradient.square().sum(1)
        runs = (gradient * input_norms[:, None]).chunk(-(-gradient.shape[1] // MOST_ROWS), dim=1)
        self.fisher = self.fisher or [run.new_zeros(run.shape[1], run.shape[1]) for run in runs]
        for fisher, run in zip(self.fisher, runs, strict=True):
            fisher.addmm_(run.T, run)

    @property
    def is_telling(self) -> bool:
        return all(one.isfinite().all() for one in self.fisher) and any(one.any() for one in self.fisher)


@fast_products()
def sensitivities(block: nn.Module, names: Collection[str], streams: Sequence[Stream]) -> dict[str, Sensitivity]:
    """Of those layers that see all of every batch, and that have an effect."""
    found = {name: Sensitivity() for name in names}
    noise = torch.Generator(streams[0].hidden.device).manual_seed(0)
    for index, stream in enumerate(streams):
        for name, gradient, input_norms in _gradients(block, names, stream, noise):
            if gradient is not None and len(input_norms) == stream.hidden.shape[:2].numel():
                found[name].add(index, gradient, input_norms)
    return {name: one for name, one in found.items() if len(one.tokens) == len(streams) and one.is_telling}


def _gradients(
    block: nn.Module, names: Collection[str], stream: Stream, noise: torch.Generator
) -> list[tuple[str, Tensor | None, Tensor]]:
    outputs, input_norms = dict[str, Tensor](), dict[str, Tensor]()

    def keep(name: str, x: Tensor, y: Tensor) -> Tensor:
        if name not in outputs:
            outputs[name], input_norms[name] = y.requires_grad_(), x.detach().norm(dim=-1).flatten()
        return y.clone()  # which the block may overwrite

    with watching(block, names, keep), torch.enable_grad():
        hidden = hidden_of(stream.through(block))
    if not hidden.requires_grad:
        return []
    norms = hidden.norm(dim=-1, keepdim=True)
    seed = torch.empty_like(hidden).normal_(generator=noise) / norms.where(norms > 0, torch.inf)
    with torch.autograd.set_multithreading_enabled(False):  # in a thread of its own, cuBLAS warns of a missing context
        gradients = torch.autograd.grad(hidden, list(outputs.values()), seed, allow_unused=True)
    return list(zip(outputs, gradients, input_norms.values(), strict=True))
