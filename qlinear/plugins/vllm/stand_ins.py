"""Stand-ins for quantized weights, which pass for floats and remember where each of their elements comes from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qlinear.checkpoints.source import LayerSource
from qlinear.formats.base import CPU
from qlinear.kernels.layout import pack
from qlinear.kernels.packed import PackedLayer
from qlinear.notices import Notices
from qlinear.plain import packable
from qlinear.scheme import Scheme
from qlinear.slicing import cut_columns, pick_rows

# An element's origin is one number, with a field of this many bits each for its layer, its column and its row.
FIELD_BITS = 21
ROW_MASK, NEXT_COLUMN, NEXT_LAYER = (1 << FIELD_BITS) - 1, 1 << FIELD_BITS, 1 << 2 * FIELD_BITS

aten = torch.ops.aten
COPIES = (aten.alias, aten.clone, aten.detach, aten._to_copy)
RESHAPES = (aten.view.default, aten._unsafe_view.default)
MOVES = (
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze, aten.expand, aten.flip),
    *(aten.slice, aten.select, aten.index, aten.index_select),
    *(aten.split, aten.split_with_sizes, aten.unbind, aten.cat, aten.stack),
)


class Ledger:
    """The layers that stand-ins stand for. `scheme` replaces their stored choice of activations."""

    def __init__(self, dtype: torch.dtype, scheme: Scheme | None, notices: Notices) -> None:
        self.dtype, self.notices, self._scheme = dtype, notices, scheme
        self._sources: list[LayerSource] = []

    def stand_in(self, source: LayerSource) -> "StandIn":
        n, k = source.stored.n, source.stored.k
        if max(n, k) > ROW_MASK:
            raise source.stored.error(source.recipe.codes, f"is of a [{n}, {k}] layer; the limit is {ROW_MASK} a side")
        rows = torch.arange(n, device=CPU) + len(self._sources) * NEXT_LAYER
        self._sources.append(source)
        return StandIn(self, rows[:, None].expand(n, k), (torch.arange(k, device=CPU) * NEXT_COLUMN).expand(n, k))

    def source_of(self, origin: Tensor) -> LayerSource:
        return self._sources[int(origin) // NEXT_LAYER]

    def shard(self, origins: Tensor, k: int, device: torch.device) -> PackedLayer:
        """The rows of k columns that start at these origins, which differ only in their row."""
        source, rows = self.source_of(origins[0]), origins & ROW_MASK
        stored, first_column = source.stored, int(origins[0]) % NEXT_LAYER // NEXT_COLUMN
        if k == stored.k and torch.equal(rows, torch.arange(stored.n, device=CPU)):
            return source.load(device, self.notices, self._scheme)
        with stored.blame(source.recipe.codes):
            weight, scheme, static = packable(source.runnable(source.recipe.read(device), self.notices, self._scheme))
        weight, scheme = pick_rows(weight, scheme, rows)
        try:
            weight, scheme = cut_columns(weight, scheme, slice(first_column, first_column + k))
        except ValueError as error:
            raise ValueError(
                f"qlinear cannot shard {stored.prefix}: {error}. Choose another --tensor-parallel-size, or, for "
                "experts, pass --enable-expert-parallel"
            ) from None
        return PackedLayer(pack(weight, scheme, static), scheme)

    def floats(self, origins: Tensor) -> Tensor:
        values = torch.empty(origins.shape, dtype=self.dtype, device=CPU)
        for layer in (origins // NEXT_LAYER).unique():
            source, own = self.source_of(layer * NEXT_LAYER), origins // NEXT_LAYER == layer
            weight = source.floats(CPU).to(self.dtype)
            values[own] = weight[origins[own] & ROW_MASK, origins[own] % NEXT_LAYER // NEXT_COLUMN]
            self.notices.add(
                "vLLM's model needs some weights as floats, so they are expanded. Skip them when quantizing",
                source.stored.prefix,
            )
        return values


class StandIn(Tensor):
    """Each element's origin is `rows + columns`. Both repeat along the other's axis, and so take next to no memory.

    Moving elements around gives another stand-in. Computing with them gives floats.
    """

    ledger: Ledger
    rows: Tensor
    columns: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, ledger: Ledger, rows: Tensor, columns: Tensor) -> "StandIn":  # type: ignore[misc]
        stand_in = Tensor._make_wrapper_subclass(cls, rows.shape, dtype=ledger.dtype, device=CPU)
        stand_in.ledger, stand_in.rows, stand_in.columns = ledger, rows, columns
        return stand_in

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StandIn(shape={list(self.shape)})"

    def row_starts(self) -> Tensor | None:
        """The first origin of each row, if each is a run of columns from one stored row."""
        rows, columns = _without_repeats(self.rows), _without_repeats(self.columns)
        is_run = columns.shape[-1] == self.shape[-1] and (columns.diff() == NEXT_COLUMN).all() and not rows.diff().any()
        return self.rows[..., 0] + self.columns[..., 0] if is_run else None

    def floats(self) -> Tensor:
        return self.ledger.floats(self.rows + self.columns)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (first, *rest), kwargs = args, kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # which inference mode leaves to us
            return result
        if all(isinstance(one, cls) for one in tree_leaves(first)):
            ledger = tree_leaves(first)[0].ledger
            if op.overloadpacket in COPIES and kwargs.get("dtype", ledger.dtype) == ledger.dtype:
                return cls(ledger, first.rows, first.columns)
            if op in RESHAPES or op.overloadpacket in MOVES:
                move = aten.reshape if op in RESHAPES else op
                rows = move(tree_map(lambda one: one.rows, first), *rest, **kwargs)
                columns = move(tree_map(lambda one: one.columns, first), *rest, **kwargs)
                return tree_map(lambda *fields: cls(ledger, *fields), rows, columns)
            if op._schema.is_mutable:
                name = ledger.source_of(tree_leaves(first)[0].rows.max()).stored.prefix
                raise ValueError(
                    f"vLLM's model changes the weight of {name}, which is quantized. Skip it when quantizing"
                )
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
        return op(*args, **kwargs)


def joined_rows(parts: list[Any], join: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """join(parts), which must leave each row whole. Fresh stand-ins still take no memory after it."""
    if not all(isinstance(part, StandIn) for part in parts):
        return join(parts)
    rows, columns = torch.broadcast_tensors(join([part.rows[:, :1] for part in parts]), parts[0].columns[0])
    return StandIn(parts[0].ledger, rows, columns)


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
