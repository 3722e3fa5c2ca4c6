"""Reads a float checkpoint one tensor at a time, by the names of a model whose experts are single layers."""

from typing import Any, NamedTuple

from torch import Tensor

from qlinear.hf.names import LoadNames
from qlinear.hf.survey import Survey
from qlinear.models.anatomy import tied_weights
from qlinear.models.experts import replace_experts
from qlinear.models.stacks import is_stacked_experts, slices_of, stacked_parameters, stacking_of


class Place(NamedTuple):
    stored: str
    part: Tensor | None = None  # of a stack of experts: a view of an empty tensor, which says where it lies


class FloatSource:
    def __init__(self, survey: Survey) -> None:
        """Unstacks the experts of the survey's model."""
        _, model, match = survey
        self.files, self._ties = match.files, tied_weights(model)
        self.places = _direct_places(model, survey)  # what transformers would convert as it loads is not here
        self.stacks: list[str] = []
        one_by_one = {name for name, _ in match.slices}
        for name, module in list(model.named_modules()):
            stacks = stacked_parameters(module) if is_stacked_experts(module) else {}
            if stacks and all(f"{name}.{key}" in self.places.keys() | one_by_one for key in stacks):
                for key, stack in stacks.items():
                    if place := self.places.pop(f"{name}.{key}", None):
                        parts = slices_of(stacking_of(module), key, stack)
                        self.places |= {f"{name}.{one}.{role}": Place(place.stored, part) for one, role, part in parts}
                self.stacks.append(name)
        self.unstack(model)
        self.places |= _direct_places(model, survey) if one_by_one else {}
        self.whole = {name: place.stored for name, place in self.places.items() if place.part is None}

    def unstack(self, model: Any) -> None:
        for name in self.stacks:
            replace_experts(model, name)

    def read(self, name: str) -> Tensor:
        ties = [other for tie in self._ties.items() if name in tie for other in tie]
        place = next((self.places[one] for one in (name, *ties) if one in self.places), None)
        if place is None:
            raise ValueError(
                f"transformers assembles {name} from other tensors as it loads, so this model cannot be calibrated a "
                "block at a time. Quantize it without calibration"
            )
        tensor, part = self.files.read(place.stored), place.part
        if part is None:
            return tensor
        return tensor.as_strided(part.shape, part.stride(), tensor.storage_offset() + part.storage_offset())


def _direct_places(model: Any, survey: Survey) -> dict[str, Place]:
    names = LoadNames(model, None)
    direct = (stored for stored in survey.match.floats.values() if not names.converted(stored))
    return {name: Place(stored) for stored in direct if (name := names.renamed(stored))}
