"""The hidden states of a batch on their way from block to block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from qlinear.quantize.moments import fast_products

Call = tuple[tuple[Any, ...], dict[str, Any]]  # what a block is given beside the hidden states


class HandedOn(NamedTuple):
    """Among a block's arguments, it stands for a further result of the block before."""

    place: int


@dataclass
class Stream:
    hidden: Tensor
    calls: Sequence[Call]  # of the blocks that are still to come
    further: tuple[Any, ...] | None = None  # results of the block before, if it gave a tuple

    @property
    def result(self) -> Any:
        return self.hidden if self.further is None else (self.hidden, *self.further)

    @fast_products()
    def through(self, block: nn.Module) -> Any:
        def given(value: Any) -> Any:
            return (self.further or ())[value.place] if isinstance(value, HandedOn) else value

        arguments, keywords = self.calls[0]
        hidden = self.hidden.clone()  # some blocks add to their input in place
        return block(hidden, *map(given, arguments), **{key: given(value) for key, value in keywords.items()})

    def advance(self, block: nn.Module, neighbour: "Stream") -> None:
        """Shares what equals the neighbour's, as T5's position bias does, which is far larger than the states."""

        def shared(ours: Any, theirs: Any) -> Any:
            return theirs if isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.equal(theirs) else ours

        result = self.through(block)
        self.hidden.copy_(hidden_of(result))
        self.calls, further = self.calls[1:], result[1:] if isinstance(result, tuple) else None
        if further and neighbour.further and len(further) == len(neighbour.further):
            further = tuple(map(shared, further, neighbour.further))
        self.further = further


class Batch(NamedTuple):
    exact: Stream  # in the float model
    actual: Stream  # in the partly quantized one


def hidden_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result  # type: ignore[no-any-return]
