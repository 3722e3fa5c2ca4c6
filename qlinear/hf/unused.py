"""Quantized layers that the model has no place for, though other engines run them: those of multi-token prediction."""

import dataclasses
from typing import Any

from qlinear.checkpoints.source import LayerSource
from qlinear.formats.base import CPU, Reader, StoredModule
from qlinear.formats.settings import CheckpointError
from qlinear.hf.match import Match, quantized_prefixes


def unused_parts(match: Match, reader: Reader | None) -> tuple[list[LayerSource], list[str]]:
    """The quantized layers, and the names of all other tensors."""
    unused = set(match.unused)
    prefixes = [prefix for prefix, own in quantized_prefixes(match.files, reader).items() if unused.issuperset(own)]
    layers = [_unused_layer(match, reader, prefix) for prefix in prefixes if reader is not None]
    claimed = {name for layer in layers for name in layer.stored.claimed}
    return layers, [name for name in match.unused if name not in claimed]


def _unused_layer(match: Match, reader: Reader, prefix: str) -> LayerSource:
    """No module gives its size, so the reader gets each one that its tensors allow."""
    probe, error = StoredModule(match.files, prefix, prefix, ("Linear",), 0, 0), None
    for n, k in _possible_sizes(probe):
        stored = dataclasses.replace(probe, n=n, k=k, claimed=set())
        try:
            return LayerSource(stored, reader.prepare(stored), has_bias=False)
        except CheckpointError as failure:
            error = error or failure
    raise error or probe.error("*", "is not a whole quantized layer")


def _possible_sizes(module: StoredModule) -> list[tuple[int, ...]]:
    sizes: list[Any]
    if module.entry("header"):
        sizes = [module.read("header", CPU).flatten().tolist()[1:3]]
    elif module.entry("weight_shape"):
        sizes = [module.read("weight_shape", CPU).flatten().tolist()]
    elif (pairs := module.entry("weight_packed") or module.entry("weight")) and pairs.dtype == "U8":
        sizes = [[*pairs.shape[:1], *(2 * columns for columns in pairs.shape[1:])]]
    elif (words := module.entry("qweight")) and (scales := module.entry("scales")):
        sizes = [[*scales.shape[1:], rows * per_word] for rows in words.shape[:1] for per_word in (8, 4, 1)]
    else:
        sizes = [entry.shape for entry in [module.entry("weight")] if entry]
    return [tuple(size) for size in sizes if len(size) == 2]
