"""The float checkpoint that vLLM is given, with stand-ins for the quantized weights."""

from collections.abc import Callable, Iterator

from torch import Tensor

from qlinear.checkpoints.source import LayerSource
from qlinear.formats.base import CPU
from qlinear.hf.float_view import FloatView
from qlinear.hf.survey import Survey
from qlinear.plugins.vllm.stand_ins import Ledger, joined_rows


class StandInView(FloatView):
    def __init__(self, survey: Survey, ledger: Ledger) -> None:
        self._ledger = ledger
        super().__init__(survey)

    def tensors(self, with_kv_scales: bool) -> Iterator[tuple[str, Tensor]]:
        unwanted = () if with_kv_scales else set(self.match.kv_scales)
        return ((name, make()) for name, make in self.makers().items() if name not in unwanted)

    def weight(self, source: LayerSource) -> Tensor:
        return source.floats(CPU) if source.stored.name in self.match.expanded else self._ledger.stand_in(source)

    def wants_stacks(self) -> bool:
        """Where transformers rearranges the original stacks, vLLM takes single experts too."""
        return self.names.keeps_stacks

    def join(self, parts: list[Tensor], joined: Callable[[list[Tensor]], Tensor]) -> Tensor:
        return joined_rows(parts, joined)
