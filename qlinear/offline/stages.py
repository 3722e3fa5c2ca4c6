"""Sorts a block's layers into those that can be calibrated together, and gathers the moments of their inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qlinear.layers.experts import QuantExperts
from qlinear.offline.sensitivity import Sensitivity
from qlinear.offline.streams import Batch, Stream
from qlinear.offline.watching import input_and_sums, watching
from qlinear.quantize.moments import Moments
from qlinear.weight import extremes

FEW_TOKENS = 256  # too few to show an expert's range


class Stage(NamedTuple):
    names: list[str]
    is_routed: bool  # whether they are experts' layers. Otherwise they read one input


class Input(NamedTuple):
    readers: list[str]
    moments: Moments | None  # None without tokens
    extent: Tensor  # the least and the greatest value


def stages_of(block: nn.Module, names: Iterable[str], stream: Stream) -> list[Stage]:
    """In the order in which they run."""
    owners = {name: ".".join(name.split(".")[:-2]) for name in names}
    routed = {name for name, owner in owners.items() if isinstance(block.get_submodule(owner), QuantExperts)}
    seen: dict[str, Tensor] = {}

    def keep(name: str, x: Tensor, _: Tensor) -> None:
        seen.setdefault(name, x)

    with watching(block, owners, keep):
        stream.through(block)
    stages: dict[Any, list[str]] = {}
    for name in (*seen, *sorted(routed - seen.keys())):  # a later batch may have tokens for those
        key = (owners[name], name.endswith("down_proj")) if name in routed else id(seen[name])
        stages.setdefault(key, []).append(name)
    return [Stage(stage, stage[0] in routed) for stage in stages.values()]


def shared_input(
    block: nn.Module,
    twin: nn.Module,
    names: list[str],
    batches: Sequence[Batch],
    caps_tokens: bool,
    sensitivities: Mapping[str, Sensitivity],
) -> Iterator[Input]:
    moments, extents = None, []
    known = [sensitivities[name] for name in names if name in sensitivities]
    for index, batch in enumerate(batches):
        x, sums = input_and_sums(twin, names, batch.actual)
        if x is None or not x.numel():
            continue
        moments = moments or Moments(x.shape[-1], x.device, caps_tokens)
        extents.append(extremes(x))
        exact, wanted = input_and_sums(block, names, batch.exact)
        # Behind a router, the two models may send different tokens.
        if exact is None or exact.shape != x.shape or x[..., 0].numel() != batch.exact.hidden.shape[:2].numel():
            moments.add(x)
            continue
        # One random gradient tells only roughly how much a token matters, so it counts by its norm, not by the square.
        importance = torch.stack([one.tokens[index] for one in known]).sum(0).sqrt() if known else None
        moments.add(x, {name: wanted[name] - sums[name] for name in sums.keys() & wanted.keys()}, importance)
    if moments is not None:
        yield Input(names, moments, _widest(extents))


def routed_inputs(twin: nn.Module, names: list[str], batches: Sequence[Batch], caps_tokens: bool) -> Iterator[Input]:
    """An expert with few tokens, or none, gets the range of all the experts together."""
    readers: dict[str, list[str]] = {}
    for name in names:
        readers.setdefault(name.rpartition(".")[0], []).append(name)
    tallies = {own[0]: _Tally(caps_tokens) for own in readers.values()}
    with watching(twin, tallies, lambda name, x, _: tallies[name].add(x)):
        for batch in batches:
            batch.actual.through(twin)
    if not (extents := [extent for tally in tallies.values() for extent in tally.extents]):
        return
    widest = _widest(extents)
    for own in readers.values():
        tally = tallies.pop(own[0])
        moments = tally.summed()
        yield Input(own, moments, _widest(tally.extents) if moments and moments.tokens >= FEW_TOKENS else widest)


class _Tally:
    """Keeps an expert's tokens as they are for as long as they take less room than their Hessian."""

    def __init__(self, caps_tokens: bool) -> None:
        self._caps_tokens, self._rows, self.extents = caps_tokens, list[Tensor](), list[Tensor]()
        self._moments: Moments | None = None

    def add(self, x: Tensor) -> None:
        self._rows.append(x)
        self.extents.append(extremes(x))
        if self._moments or sum(map(len, self._rows)) >= x.shape[-1]:
            self.summed()

    def summed(self) -> Moments | None:
        if self._rows:
            x, self._rows = torch.cat(self._rows), []
            self._moments = self._moments or Moments(x.shape[-1], x.device, self._caps_tokens)
            self._moments.add(x)
        return self._moments


def _widest(extents: list[Tensor]) -> Tensor:
    return extremes(torch.cat(extents))
