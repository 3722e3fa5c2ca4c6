"""Finds the layers of a record that read the same input, and makes them one launch."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from qlinear.acceleration.recorder import Recorder
from qlinear.acceleration.snapshot import modules_of
from qlinear.layers.merged import merge, obstacle
from qlinear.notices import Notices


class Merges:
    """All the records of a model share them, since a layer's memory can lie in only one merged layer."""

    def __init__(self, model: nn.Module) -> None:
        self._names: Mapping[int, str] = {id(module): name for name, module in model.named_modules()}
        self._merged: dict[tuple[nn.Module, ...], nn.Module] = {}
        self._members: set[nn.Module] = set()
        # An adapter is swapped, trained and saved by itself, and a tied weight cannot lie in two merged layers.
        weights = {module: [*map(id, module.parameters(recurse=False))] for module in modules_of(model)}
        owners = Counter(weight for own in weights.values() for weight in own)
        self._kept_apart = {
            module
            for module, own in weights.items()
            if ".lora_" in self._names[id(module)] or any(owners[weight] > 1 for weight in own)
        }

    def apply(self, recorder: Recorder, notices: Notices) -> None:
        readers: dict[Any, list[Any]] = {}
        for node in recorder.graph.nodes:
            if node.op == "call_module" and recorder.is_stable(node.args[0]) and recorder.is_stable(node):
                layer = recorder.constants[node.target]
                if layer not in self._kept_apart:
                    readers.setdefault((node.args[0], type(layer)), []).append(node)
        for nodes in readers.values():
            layers = tuple(recorder.constants[node.target] for node in nodes)
            if len(set(layers)) == len(layers) > 1 and (merged := self._merge(layers, notices)):
                _read_from(recorder, merged, nodes)

    def _merge(self, layers: tuple[nn.Module, ...], notices: Notices) -> nn.Module | None:
        if layers not in self._merged and self._members.isdisjoint(layers):
            if cause := obstacle(layers):
                parents, _, leaves = zip(*(self._names[id(layer)].rpartition(".") for layer in layers), strict=True)
                notices.add(f"{', '.join(leaves)} stay separate launches, since {cause}", parents[0])
            else:
                self._merged[layers] = merge(layers)
                self._members.update(layers)
        return self._merged.get(layers)


def _read_from(recorder: Recorder, merged: nn.Module, nodes: list[fx.Node]) -> None:
    with recorder.graph.inserting_before(nodes[0]):
        whole = recorder.graph.call_module(recorder.name_for(merged), nodes[0].args)
    start = 0
    for node in nodes:
        width = node.meta["value"].shape[-1]
        node.op, node.target, node.args = "call_function", torch.narrow, (whole, -1, start, width)
        start += width
