"""Joins single experts into the stacks of gpt-oss's own format."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from qlinear.formats.base import UnfitError, Writer
from qlinear.formats.gpt_oss import GptOssWriter
from qlinear.hf.names import EXPERT
from qlinear.models.stacks import Stacking
from qlinear.number_types import Number

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
INTERLEAVED = Stacking(is_transposed=False, is_concatenated=False)


def fits_own_format(model: Any, kinds: Mapping[str, Number]) -> bool:
    """Whether these quantized layers are whole blocks of gpt-oss's experts, in MXFP4."""
    experts = [*map(EXPERT.fullmatch, kinds)]
    if model.config.model_type != "gpt_oss" or not all(experts) or set(kinds.values()) != {Number.MXFP4}:
        return False
    blocks = {expert["stack"] for expert in experts if expert}
    return len(kinds) == 3 * int(model.config.num_local_experts) * len(blocks)


def in_stacks(
    writer: Writer | None, model: Any, kinds: Mapping[str, Number], tensors: Iterable[tuple[str, Tensor]]
) -> Iterable[tuple[str, Tensor]]:
    """The tensors as they go into that writer's files."""
    if not isinstance(writer, GptOssWriter):
        return tensors
    if not fits_own_format(model, kinds):
        raise UnfitError(f"{writer.name} holds only gpt-oss with whole blocks of MXFP4 experts, and all else float")
    return _stacked(tensors, model.config.num_local_experts)


def _stacked(tensors: Iterable[tuple[str, Tensor]], count: int) -> Iterator[tuple[str, Tensor]]:
    """Holds a stack's parts only until it is whole."""
    waiting: dict[str, dict[tuple[int, str], Tensor]] = {}
    for name, tensor in tensors:
        if (expert := EXPERT.fullmatch(name)) is None:
            yield name, tensor
            continue
        stack = next(stack for stack, parts in PARTS.items() if expert["projection"] in parts)
        joined = f"{expert['stack']}.{stack}_{expert['role'][1:]}"
        waiting.setdefault(joined, {})[int(expert["index"]), expert["projection"]] = tensor
        if len(waiting[joined]) == count * len(PARTS[stack]):
            yield joined, INTERLEAVED.joined([part for _, part in sorted(waiting.pop(joined).items())], count)
    if waiting:
        raise UnfitError(f"{min(waiting)} lacks some of its {count} experts")
