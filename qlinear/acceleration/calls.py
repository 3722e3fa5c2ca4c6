"""A call of a model's forward, taken apart into what a record has as inputs and what it has built in."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Dims = tuple[str | int, ...]  # sizes, or their names

TOKENS, EMBEDDINGS, POSITIONS, MASK = "input_ids", "inputs_embeds", "position_ids", "attention_mask"
KEPT = "logits_to_keep"
ROTATION = ("rotation_cos", "rotation_sin")  # no keywords: they are what a rotary embedding gave beforehand
PER_TOKEN = (TOKENS, EMBEDDINGS, POSITIONS, "cache_position", "token_type_ids", "mm_token_type_ids", *ROTATION)


class Call(NamedTuple):
    inputs: dict[str, Tensor]  # with something for each new token
    mask: Tensor | None
    cache: Any
    settings: dict[str, Any]
    carried: dict[str, Any]  # such as images, or their sizes, which generate hands to every step in vain
    batch: int
    length: int  # the new tokens of each sequence

    @classmethod
    def of(cls, keywords: dict[str, Any], cache_keyword: str) -> "Call | None":
        """None if it has neither tokens nor embeddings, or both, which is for transformers to refuse."""
        given = {name: value for name, value in keywords.items() if value is not None}
        cache, mask = given.pop(cache_keyword, None), given.pop(MASK, None)
        others = {name: given.pop(name) for name in list(given) if not _is_setting(given[name])}
        inputs = {name: others.pop(name) for name in PER_TOKEN if isinstance(others.get(name), Tensor)}
        main = [inputs[name] for name in (TOKENS, EMBEDDINGS) if name in inputs]
        if len(main) != 1 or main[0].ndim != 2 + (EMBEDDINGS in inputs) or main[0].numel() == 0:
            return None
        call = cls(inputs, mask, cache, given, others, *main[0].shape[:2])
        others.update({name: inputs.pop(name) for name in list(inputs) if "length" not in call.dims(name)})
        if (kept := given.get(KEPT, 0)) > 1 and call.length > 1:  # as a tensor, so that one record serves any count
            inputs[KEPT] = torch.arange(max(0, call.length - given.pop(KEPT)), call.length, device=call.device)
        elif kept > 1:
            given[KEPT] = 1
        return call

    @property
    def device(self) -> torch.device:
        return next(iter(self.inputs.values())).device

    def tensors(self) -> list[Tensor]:
        """In the order in which a program takes them."""
        return [one.contiguous() for one in (*self.inputs.values(), self.mask) if one is not None]

    def sizes(self) -> dict[str, int]:
        return {"batch": self.batch, "length": self.length, "kept": len(self.inputs.get(KEPT, ()))}

    def dims(self, name: str) -> Dims:
        """Of an input. Positions may have further dimensions in front, and embeddings have one behind."""
        if name == KEPT:
            return ("kept",)
        dims: list[str | int] = [*self.inputs[name].shape]
        last = len(dims) - 1 - (name in (EMBEDDINGS, *ROTATION))
        for place, role, size in ((last, "length", self.length), (last - 1, "batch", self.batch)):
            if place >= 0 and dims[place] == size:
                dims[place] = role
        return tuple(dims)

    def kind(self) -> Hashable:
        """What calls must have in common to share a record."""
        inputs = tuple((name, tensor.dtype, tensor.device, self.dims(name)) for name, tensor in self.inputs.items())
        return inputs, repr(self.settings), tuple(self.carried)


def _is_setting(value: Any) -> bool:
    return isinstance(value, bool | int | float | str) or (type(value) is dict and not value)
