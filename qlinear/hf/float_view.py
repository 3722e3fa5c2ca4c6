"""A quantized checkpoint as the float one that it stands for, under the architecture's original names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from qlinear.checkpoints.source import LayerSource
from qlinear.hf.names import EXPERT, SaveNames
from qlinear.hf.stacked_files import view_like
from qlinear.hf.survey import Survey
from qlinear.hf.unused import unused_parts
from qlinear.layers.floats import is_conv1d
from qlinear.models.stacks import is_stacked_experts, slices_of, stacked_parameters, stacking_of

Maker = Callable[[], Tensor]


class FloatView:
    """A loader may know an architecture's experts only as its first files had them: in stacks, or one by one."""

    def __init__(self, survey: Survey, is_original: bool = True) -> None:
        """Unless `is_original`, what was quantized gets the model's own names and stacks, and the rest is as stored."""
        checkpoint, self.model, self.match = survey
        self._is_original = is_original
        match, self.names = survey.match, SaveNames(survey.model)
        spare, unused = unused_parts(match, checkpoint.reader)
        stored = (*match.floats.values(), *unused, *match.kv_scales)
        self._makers: dict[str, Maker] = {name: partial(self.read, name) for name in stored}
        self._makers |= {f"{source.stored.prefix}.weight": partial(self.weight, source) for source in spare}
        self._in_model = {stored: name for name, stored in match.found.items()}
        self._made: dict[str, str] = {}
        for name, source in (match.layers | match.expanded).items():
            self._add(source.stored.prefix, name, "weight", partial(self._as_stored, name, source))
            if source.has_bias:
                self._add(source.stored.prefix, name, "bias", partial(self.read, f"{source.stored.prefix}.bias"))
        for name, module in self.model.named_modules():
            if name in match.stacks and (self.wants_stacks() or not is_original):
                self._stack(name, module)
            elif is_stacked_experts(module) and self.names.reads_single_experts and is_original:
                self._split(name, module)

    def makers(self) -> dict[str, Maker]:
        return {self._named(name): make for name, make in sorted(self._makers.items())}

    def read(self, stored: str) -> Tensor:
        return self.match.read_finite(stored)

    def weight(self, source: LayerSource) -> Tensor:
        """[N, K]."""
        raise NotImplementedError

    def wants_stacks(self) -> bool:
        return not self.names.reads_single_experts

    def join(self, parts: list[Tensor], joined: Callable[[list[Tensor]], Tensor]) -> Tensor:
        return joined(parts)

    def _add(self, prefix: str, layer: str, role: str, make: Maker) -> None:
        stored = f"{prefix}.{role}"
        self._makers[stored] = make
        self._in_model[stored] = self._made[stored] = f"{layer}.{role}"

    def _named(self, stored: str) -> str:
        return self._original(stored) if self._is_original else self._made.get(stored, stored)

    def _original(self, stored: str) -> str:
        """Tools also write transformers' newer names, and either set of words for an expert's projections."""
        name = self._in_model.get(stored, "")
        if name == stored:
            return self.names.original(name)
        if (own := EXPERT.fullmatch(stored)) and (wanted := EXPERT.fullmatch(self.names.original(name))):
            return f"{own['stack']}.{own['index']}.{wanted['projection']}{own['role'] or ''}"
        return stored

    def _as_stored(self, name: str, source: LayerSource) -> Tensor:
        return self.weight(source).T if is_conv1d(self.model.get_submodule(name)) else self.weight(source)

    def _stack(self, name: str, module: Any) -> None:
        count, stacking = module.num_experts, module.stacking
        in_files = {own: stored for stored, own in self._in_model.items() if own.startswith(name)}
        prefix = in_files[f"{name}.0.down_proj.weight"].rsplit(".0.", 1)[0]

        def stacked(makers: Sequence[Maker]) -> Tensor:
            whole = self.join([make() for make in makers], partial(stacking.joined, count=count))
            return whole.mT if whole.ndim == 3 and stacking.is_transposed else whole

        for projections in module.sides:
            stack = projections[0] if len(projections) == 1 else "gate_up_proj"
            for role, suffix in (("weight", ""), ("bias", "_bias")):
                parts = [
                    in_files.get(f"{name}.{index}.{one}.{role}", "") for index in range(count) for one in projections
                ]
                if parts[0] in self._makers:
                    self._add(prefix, name, stack + suffix, partial(stacked, [*map(self._makers.pop, parts)]))

    def _split(self, name: str, module: nn.Module) -> None:
        def part_of(stored: str, like: Tensor) -> Tensor:
            return view_like(self.match.files.read(stored), like)

        for role, parameter in stacked_parameters(module).items():
            prefix, _, leaf = (stored := self.match.found[f"{name}.{role}"]).rpartition(".")
            if leaf == role and self.match.files.entries[stored].shape == parameter.shape:
                del self._makers[stored]
                for layer, kind, like in slices_of(stacking_of(module), role, parameter):
                    self._add(f"{prefix}.{layer}", f"{name}.{layer}", kind, partial(part_of, stored, like))
