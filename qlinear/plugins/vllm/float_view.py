"""A quantized checkpoint as the float one that vLLM would read: the same names, with stand-ins for the weights."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from qlinear.formats.base import CPU
from qlinear.hf.gpt_oss import PARTS, interleaved
from qlinear.hf.match import quantized_prefixes
from qlinear.hf.names import EXPERT, SaveNames
from qlinear.hf.stacked_files import view_like
from qlinear.hf.survey import Survey
from qlinear.layers.floats import is_conv1d
from qlinear.models.stacks import is_stacked_experts, slices_of, stacked_parameters, stacking_of
from qlinear.plugins.vllm.stand_ins import Ledger, joined_rows


class FloatView:
    """vLLM knows gpt-oss's experts only as stacks, and Mixtral's or DeepSeek's only one by one."""

    def __init__(self, survey: Survey, ledger: Ledger, with_kv_scales: bool) -> None:
        checkpoint, self._model, self._match = survey
        match, self._ledger, self._names = survey.match, ledger, SaveNames(survey.model)
        quantized = quantized_prefixes(match.files, checkpoint.reader)
        unused = [name for name in match.unused if name.rpartition(".")[0] not in quantized]
        stored = (*match.floats.values(), *unused, *match.kv_scales * with_kv_scales)
        self._makers: dict[str, Callable[[], Tensor]] = {name: partial(match.files.read, name) for name in stored}
        for name, source in (match.layers | match.expanded).items():
            prefix = self._spelled(source.stored.prefix, name)
            self._makers[f"{prefix}.weight"] = partial(self._weight, name)
            if source.has_bias:
                self._makers[f"{prefix}.bias"] = partial(source.stored.read_floats, "bias", CPU)
        for name, module in self._model.named_modules():
            if name in match.stacks and not module.stacking.is_concatenated:
                self._interleave(name)
            elif is_stacked_experts(module) and self._names.reads_single_experts:
                self._split(name)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, make()) for name, make in sorted(self._makers.items()))

    def _weight(self, name: str) -> Tensor:
        if name in self._match.expanded:
            return self._match.expand(self._model, name)
        stand_in = self._ledger.stand_in(self._match.layers[name])
        return stand_in.T if is_conv1d(self._model.get_submodule(name)) else stand_in

    def _spelled(self, prefix: str, name: str) -> str:
        """With the architecture's own word for an expert's projection, which some tools do not use."""
        if not EXPERT.fullmatch(name):
            return prefix
        return f"{prefix.rpartition('.')[0]}.{self._names.stored(name).rpartition('.')[2]}"

    def _interleave(self, name: str) -> None:
        count = self._model.get_submodule(name).num_experts
        prefix = self._match.found[f"{name}.0.down_proj.weight"].rsplit(".0.", 1)[0]

        def stacked(makers: Sequence[Callable[[], Tensor]]) -> Tensor:
            whole = joined_rows([make() for make in makers], partial(interleaved, count=count))
            return whole.mT if whole.ndim == 3 else whole

        for stack, projections in PARTS.items():
            for role, suffix in (("weight", ""), ("bias", "_bias")):
                parts = [f"{prefix}.{index}.{one}.{role}" for index in range(count) for one in projections]
                if parts[0] in self._makers:
                    self._makers[f"{prefix}.{stack}{suffix}"] = partial(stacked, [*map(self._makers.pop, parts)])

    def _split(self, name: str) -> None:
        module, files = self._model.get_submodule(name), self._match.files

        def part_of(stored: str, like: Tensor) -> Tensor:
            return view_like(files.read(stored), like)

        for role, parameter in stacked_parameters(module).items():
            prefix, _, leaf = (stored := self._match.found[f"{name}.{role}"]).rpartition(".")
            if leaf == role and files.entries[stored].shape == parameter.shape:
                del self._makers[stored]
                for layer, kind, like in slices_of(stacking_of(module), role, parameter):
                    spelling = self._spelled(f"{prefix}.{layer}", f"{name}.{layer}")
                    self._makers[f"{spelling}.{kind}"] = partial(part_of, stored, like)
