"""AWQ checkpoints in the GEMM layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlinear.formats.base import Recipe, StoredModule
from qlinear.formats.gptq import Grouping, claim_grouped, grouped_layer
from qlinear.formats.words import unpack_words
from qlinear.number_types import Number
from qlinear.plain import PlainLayer


def unpack_awq(words: Tensor, count: int) -> Tensor:
    """As unpack_words, but a word holds its even codes first, and then its odd ones."""
    fields = unpack_words(words, 4, words.shape[1] * 8)
    return fields.view(len(words), -1, 2, 4).transpose(2, 3).flatten(1)[:, :count]


def prepare_awq(module: StoredModule, candidates: Sequence[Grouping]) -> Recipe:
    grouping = claim_grouped(module, candidates, along_k=False)
    if grouping.bits != 4:
        raise module.error("qweight", f"has {grouping.bits} bits, but AWQ's layout is defined only for 4")

    def read(device: torch.device) -> PlainLayer:
        values, zeros = (unpack_awq(module.read(suffix, device), module.n) for suffix in ("qweight", "qzeros"))
        return grouped_layer(module, grouping, values.T, zeros)

    return module.recipe(Number.INT4, "qweight", read)
