"""AWQ checkpoints in the GEMM layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qlinear.formats.base import Reader, Recipe, StoredModule
from qlinear.formats.gptq import Grouping, Overrides, claim_grouped, grouped_layer
from qlinear.formats.layouts import AWQ, layout_among
from qlinear.formats.settings import Settings
from qlinear.formats.words import unpack_words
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

    return module.recipe("int4", "qweight", read)


class AwqReader(Reader):
    name = "AWQ"
    markers = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        layout_among(settings, AWQ)
        if settings.get("backend", str, "").lower() == "llm-awq":
            raise settings.refusal("backend", 'that is another AWQ layout; qlinear reads "gemm"')
        # Symmetric weights are stored with zeros of 8, and every GEMM kernel applies qzeros whatever the config says.
        # Nor does the layout have an act-order.
        settings.accept("zero_point sym desc_act w_bit q_group_size")
        # The first names are config.json's, which wins over a side file.
        bits = settings.choice("bits" if "bits" in settings else "w_bit", [4], 4)
        group_size = settings.group_size("group_size" if "group_size" in settings else "q_group_size", 128)
        self._overrides = Overrides(settings, Grouping(bits, group_size, False, False))

    def prepare(self, module: StoredModule) -> Recipe:
        return prepare_awq(module, self._overrides.candidates(module))
