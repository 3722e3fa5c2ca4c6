"""Reads a float checkpoint one tensor at a time, by the names of a model whose experts are single layers."""

import copy
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from qlinear.hf.names import LoadNames
from qlinear.hf.stacked_files import view_like
from qlinear.hf.survey import Survey
from qlinear.models.anatomy import tied_weights
from qlinear.models.experts import replace_experts
from qlinear.models.stacks import slices_of, stacked_parameters, stacking_of


class Place(NamedTuple):
    stored: tuple[str, ...]  # several where transformers would join them as it loads
    converted: str | None = None  # the name of what it would then make of them
    part: Tensor | None = None  # of a stack of experts: a view of an empty tensor, which says where it lies


class FloatSource:
    def __init__(self, survey: Survey) -> None:
        """Unstacks the experts of the survey's model."""
        _, model, match = survey
        self.files, self._ties = match.files, tied_weights(model)
        self._names = LoadNames(copy.deepcopy(model), None)
        # A block's layers alternate between its two stacks.
        self._converted = functools.lru_cache(2)(functools.partial(self._names.convert, read=match.files.read))
        one_by_one = {name for name, _ in match.slices}
        self.places = _direct_places(self._names, survey) | {
            name: place for name, place in _converted_places(self._names, survey).items() if name not in one_by_one
        }
        self.stacks: list[str] = []
        for name, module in list(model.named_modules()):
            stacks = stacked_parameters(module) if (stacking := stacking_of(module)) else {}
            if stacks and all(f"{name}.{key}" in self.places.keys() | one_by_one for key in stacks):
                for key, stack in stacks.items():
                    if place := self.places.pop(f"{name}.{key}", None):
                        parts = slices_of(stacking, key, stack)
                        self.places |= {f"{name}.{one}.{role}": place._replace(part=part) for one, role, part in parts}
                self.stacks.append(name)
        self.unstack(model)
        self.places |= _direct_places(LoadNames(model, None), survey) if one_by_one else {}
        self.whole = {  # for SaveNames
            name: place.stored[0].removesuffix(".weight") + ".weight"
            for name, place in self.places.items()
            if place.part is None and not place.converted and name.endswith(".weight")
        }

    def unstack(self, model: Any) -> None:
        for name in self.stacks:
            replace_experts(model, name)

    def can_replace(self, name: str) -> bool:
        """Whether the weight can be written under a name of its own."""
        return name in self.whole or (name in self.places and self.places[name].part is not None)

    def slices_beside(self, weights: Collection[str]) -> list[str]:
        """Those of the weights' blocks of experts, and of any other that is stored together with one of those."""
        slices = {name: place.stored[0] for name, place in self.places.items() if place.part is not None}
        blocks = {block_of(name) for name in weights if name in slices}
        stored = {first for name, first in slices.items() if block_of(name) in blocks}
        return [name for name, first in slices.items() if first in stored]

    def read(self, name: str) -> Tensor:
        ties = [other for tie in self._ties.items() if name in tie for other in tie]
        place = next((self.places[one] for one in (name, *ties) if one in self.places), None)
        if place is None:
            raise ValueError(f"{name} is not in the files, so this model cannot be calibrated. Quantize it without")
        tensor = self._converted(place.stored)[place.converted] if place.converted else self.files.read(place.stored[0])
        return tensor if place.part is None else view_like(tensor, place.part)


def block_of(slice_name: str) -> str:
    return slice_name.rsplit(".", 3)[0]


def _direct_places(names: LoadNames, survey: Survey) -> dict[str, Place]:
    direct = (stored for stored in survey.match.floats.values() if not names.converted(stored))
    return {name: Place((stored,)) for stored in direct if (name := names.renamed(stored))}


def _converted_places(names: LoadNames, survey: Survey) -> dict[str, Place]:
    sources: dict[tuple[str, ...], list[str]] = {}
    for stored in survey.match.floats.values():
        if conversion := names.converted(stored):
            sources.setdefault(tuple(conversion.targets), []).append(stored)
    return {name: Place(tuple(stored), name) for targets, stored in sources.items() for name in targets}
