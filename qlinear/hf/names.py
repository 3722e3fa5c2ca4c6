"""Translates between a tensor's name in a checkpoint and its name in a transformers model, which often differ."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
EXPERT = re.compile(r"(?P<stack>.*\bexperts)\.(?P<index>[0-9]{1,9})\.(?P<projection>\w+)(?P<role>\.\w+)?")


class Conversion(NamedTuple):
    spelling: str  # by which transformers knows the stored tensor
    targets: list[str]
    converter: Any
    pattern: str  # which of the converter's sources it is

    @property
    def sources(self) -> int:
        """How many kinds of tensor go into the targets."""
        return len(self.converter.source_patterns)


class LoadNames:
    """From a checkpoint's names to those of the model, as it is when this is made."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._converters = [one for one in conversions if isinstance(one, WeightConverter)]
        self._model, self._base = model, model.base_model_prefix
        self.state = model.state_dict()

    def renamed(self, stored: str) -> str | None:
        """The model's tensor that holds just these values."""
        for spelling in _spellings(stored):
            for renamings in (self._renamings, []):
                if (name := rename_source_key(spelling, renamings, [], self._base, self.state)[0]) in self.state:
                    return name  # type: ignore[no-any-return]
        return None

    def splits_weights(self) -> bool:
        """Whether any layer's weight is cut into several as it loads."""
        splitting = (one for one in self._converters if len(one.target_patterns) > 1)
        return any(pattern.endswith(".weight") for one in splitting for pattern in one.source_patterns)

    def converted(self, stored: str) -> Conversion | None:
        """What transformers makes from this tensor by stacking, splitting or transposing."""
        for spelling in _spellings(stored):
            name, pattern = rename_source_key(spelling, self._renamings, self._converters, self._base, self.state)
            if pattern is not None and name in self.state:
                converter = next(one for one in self._converters if pattern in one.source_patterns)
                targets = [name.replace(converter.target_patterns[0], one) for one in converter.target_patterns]
                return Conversion(spelling, targets, converter, pattern)
        return None

    def convert(self, sources: Collection[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Makes the targets of all the stored tensors that go into one conversion."""
        conversions: dict[str, Any] = {name: self.converted(name) for name in sorted(sources, key=dot_natural_key)}
        first = next(iter(conversions.values()))
        converter = copy.deepcopy(first.converter)
        for stored, conversion in conversions.items():
            converter.add_tensor(first.targets[0], stored, conversion.pattern, functools.partial(read, stored))
        made = converter.convert(first.targets[0], model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}


class SaveNames:
    """From the names of a model's modules to those that its original checkpoints, and so vLLM, use."""

    def __init__(self, model: Any, in_files: Mapping[str, str] | None = None) -> None:
        """A module whose weight is among `in_files` keeps the name that it has there."""
        self._in_files = in_files or {}
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        renamings = [
            one for one in conversions if isinstance(one, WeightRenaming) and not isinstance(one, PrefixChange)
        ]
        self._reversed = [one.reverse_transform() for one in reversed(renamings)]
        patterns = [pattern for one in conversions for pattern in one.source_patterns]
        self.reads_single_experts = any("experts.*" in pattern for pattern in patterns)
        converters = (one for one in conversions if isinstance(one, WeightConverter))
        self.keeps_stacks = not any("experts" in pattern for one in converters for pattern in one.target_patterns)
        mixtral = any(".w1." in pattern for pattern in patterns)
        self._projections = {ours: theirs for theirs, ours in MIXTRAL_NAMES.items() if mixtral}

    def stored(self, module: str) -> str:
        if own := self._in_files.get(f"{module}.weight", "").rpartition(".")[0]:
            return own
        return self.original(f"{module}.weight").removesuffix(".weight")

    def beside(self, tensor: str) -> str:
        """For a new tensor of a module whose layers are in the files."""
        module, _, role = tensor.rpartition(".")
        layers = (name.removesuffix(".weight") for name in self._in_files if name.rsplit(".", 2)[0] == module)
        return f"{self.stored(layer).rpartition('.')[0]}.{role}" if (layer := next(layers, "")) else tensor

    def original(self, tensor: str) -> str:
        if (expert := EXPERT.fullmatch(tensor)) and expert["projection"] in self._projections:
            tensor = _with_projection(expert, self._projections[expert["projection"]])
        name: str = rename_source_key(tensor, self._reversed, [], reverse=True)[0]
        return name


def _spellings(stored: str) -> list[str]:
    """Tools write an expert's projections under either set of names, whatever the architecture."""
    expert = EXPERT.fullmatch(stored)
    pairs = [*MIXTRAL_NAMES.items(), *((ours, theirs) for theirs, ours in MIXTRAL_NAMES.items())]
    return [stored, *(_with_projection(expert, new) for old, new in pairs if expert and expert["projection"] == old)]


def _with_projection(expert: re.Match[str], projection: str) -> str:
    return f"{expert['stack']}.{expert['index']}.{projection}{expert['role'] or ''}"
