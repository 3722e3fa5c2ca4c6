"""Whether a recorded step gives the same result whatever the count of empty slots after its tokens."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from qlinear.acceleration.recorder import UnrecordableError

aten = torch.ops.aten
# They take a size only to shape their result.
SHAPERS = (
    *(aten.view, aten.reshape, aten.expand, aten.repeat, aten.unflatten, aten.pad, aten.constant_pad_nd),
    *(aten.empty, aten.zeros, aten.ones, aten.full, aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
)


def require_any_span(graph: fx.Graph, sizes: Collection[Any]) -> None:
    """On buffers, the keys are longer than the text. So code may not count back from their end, nor compute with
    their length. `sizes` are the symbols of that length."""
    symbols = {size.node._expr for size in sizes if isinstance(size, torch.SymInt)}

    def is_span(value: Any) -> bool:
        value = value.meta.get("size") if isinstance(value, fx.Node) else value
        return hasattr(value, "node") and not symbols.isdisjoint(value.node._expr.free_symbols)

    for node in graph.nodes:
        op = getattr(node.target, "overloadpacket", None)
        if op in (aten.slice, aten.select, aten.narrow):
            dim, start, stop = (*node.args, None, None, None)[1:4]
            counts_back = any(type(one) is int and one < 0 for one in (start, stop))
            is_misled = is_span(start) or (
                counts_back and is_span(node.all_input_nodes[0].meta["value"].shape[dim or 0])
            )
        elif op is aten.arange:
            is_misled = len(node.args) > 1 and is_span(node.args[0])
        else:
            is_misled = op not in SHAPERS and any(map(is_span, node.all_input_nodes))
        if is_misled:
            raise UnrecordableError("its code takes the length of its keys or its mask for the count of tokens")
