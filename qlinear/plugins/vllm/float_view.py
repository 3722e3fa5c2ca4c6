"""A quantized checkpoint as the float one that vLLM would read: the original names, with stand-ins for the weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from qlinear.formats.base import CPU
from qlinear.hf.names import EXPERT, SaveNames
from qlinear.hf.stacked_files import view_like
from qlinear.hf.survey import Survey
from qlinear.hf.unused import unused_parts
from qlinear.layers.floats import is_conv1d
from qlinear.models.stacks import is_stacked_experts, slices_of, stacked_parameters, stacking_of
from qlinear.plugins.vllm.stand_ins import Ledger, joined_rows


class FloatView:
    """vLLM may know an architecture's experts only as its first files had them: in stacks, or one by one."""

    def __init__(self, survey: Survey, ledger: Ledger, with_kv_scales: bool) -> None:
        checkpoint, self._model, self._match = survey
        match, self._ledger, self._names = survey.match, ledger, SaveNames(survey.model)
        spare, unused = unused_parts(match, checkpoint.reader)
        stored = (*match.floats.values(), *unused, *match.kv_scales * with_kv_scales)
        self._makers: dict[str, Callable[[], Tensor]] = {name: partial(match.files.read, name) for name in stored}
        self._makers |= {f"{source.stored.prefix}.weight": partial(ledger.stand_in, source) for source in spare}
        self._in_model = {stored: name for name, stored in match.found.items()}
        for name, source in (match.layers | match.expanded).items():
            self._add(source.stored.prefix, name, "weight", partial(self._weight, name))
            if source.has_bias:
                self._add(source.stored.prefix, name, "bias", partial(source.stored.read_floats, "bias", CPU))
        for name, module in self._model.named_modules():
            if name in match.stacks and self._names.keeps_stacks:
                self._stack(name, module)
            elif is_stacked_experts(module) and self._names.reads_single_experts:
                self._split(name, module)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((self._original(name), make()) for name, make in sorted(self._makers.items()))

    def _add(self, prefix: str, layer: str, role: str, make: Callable[[], Tensor]) -> None:
        self._makers[f"{prefix}.{role}"], self._in_model[f"{prefix}.{role}"] = make, f"{layer}.{role}"

    def _original(self, stored: str) -> str:
        """Tools also write transformers' newer names, and either set of words for an expert's projections."""
        name = self._in_model.get(stored, "")
        if name == stored:
            return self._names.original(name)
        if (own := EXPERT.fullmatch(stored)) and (wanted := EXPERT.fullmatch(self._names.original(name))):
            return f"{own['stack']}.{own['index']}.{wanted['projection']}{own['role'] or ''}"
        return stored

    def _weight(self, name: str) -> Tensor:
        if name in self._match.expanded:
            return self._match.expand(self._model, name)
        stand_in = self._ledger.stand_in(self._match.layers[name])
        return stand_in.T if is_conv1d(self._model.get_submodule(name)) else stand_in

    def _stack(self, name: str, module: Any) -> None:
        count, stacking = module.num_experts, module.stacking
        prefix = self._match.found[f"{name}.0.down_proj.weight"].rsplit(".0.", 1)[0]

        def stacked(makers: Sequence[Callable[[], Tensor]]) -> Tensor:
            whole = joined_rows([make() for make in makers], partial(stacking.joined, count=count))
            return whole.mT if whole.ndim == 3 and stacking.is_transposed else whole

        for projections in module.sides:
            stack = projections[0] if len(projections) == 1 else "gate_up_proj"
            for role, suffix in (("weight", ""), ("bias", "_bias")):
                parts = [f"{prefix}.{index}.{one}.{role}" for index in range(count) for one in projections]
                if parts[0] in self._makers:
                    self._add(prefix, name, stack + suffix, partial(stacked, [*map(self._makers.pop, parts)]))

    def _split(self, name: str, module: nn.Module) -> None:
        files = self._match.files

        def part_of(stored: str, like: Tensor) -> Tensor:
            return view_like(files.read(stored), like)

        for role, parameter in stacked_parameters(module).items():
            prefix, _, leaf = (stored := self._match.found[f"{name}.{role}"]).rpartition(".")
            if leaf == role and files.entries[stored].shape == parameter.shape:
                del self._makers[stored]
                for layer, kind, like in slices_of(stacking_of(module), role, parameter):
                    self._add(f"{prefix}.{layer}", f"{name}.{layer}", kind, partial(part_of, stored, like))
