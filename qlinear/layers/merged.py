"""Layers that read the same input, as one launch.

The merged layer owns the memory, and its members keep views of their channels. So there is one copy of the weights,
and each member still runs, and saves under its own name, as it did before.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qlinear.kernels.layout import PackedWeight
from qlinear.kernels.tiling import STRIP
from qlinear.layers.linear import QuantLinear
from qlinear.layers.views import leave_view


def obstacle(layers: Sequence[Any]) -> str | None:
    """Why one launch would not be exactly these layers, if it would not."""
    if differ([type(layer) for layer in layers]):
        return "only some of them are quantized"
    if differ([None if layer.bias is None else layer.bias.dtype for layer in layers]):
        return "their biases differ in kind"
    if not isinstance(layers[0], QuantLinear):
        return None
    if any(layer._forced_kernel for layer in layers):
        return "a kernel is forced"
    if differ([layer.batch_invariant for layer in layers]):
        return "only some of them are batch-invariant"
    packs = [layer.packed for layer in layers]
    if differ([pack.layout._replace(n=0, block_rows=_merged_block_rows(pack)) for pack in packs]):
        return "their schemes differ"
    if meaning := input_difference(packs):
        return f"their {meaning} differ"
    unit = STRIP if packs[0].layout.tiled else _merged_block_rows(packs[0])
    if any(pack.layout.n % unit for pack in packs[:-1]):
        return f"their widths are not multiples of {unit}"
    return None


def input_difference(packs: Sequence[PackedWeight]) -> str | None:
    """What keeps these weights from sharing one prepared input."""
    if differ([None if pack.columns is None else pack.columns.tolist() for pack in packs]):
        return "column orders"
    return "static activation scales" if differ([pack.static_range() for pack in packs]) else None


def merge(layers: Sequence[Any]) -> nn.Module:
    """A layer whose output is theirs, side by side. They must have no `obstacle`."""
    merged: Any
    if isinstance(layers[0], QuantLinear):
        merged = QuantLinear(_merged_weight(layers), layers[0].scheme, None, layers[0]._float_dtype)
        for layer in (merged, *layers) if layers[0].batch_invariant else ():
            layer.add_up_as(merged.out_features)  # a member still runs by itself in some calls
    else:
        merged = nn.Linear(layers[0].in_features, sum(one.out_features for one in layers), bias=False, device="meta")
        merged.weight = nn.Parameter(_share(layers, "weight"), requires_grad=False)
    if layers[0].bias is not None:
        merged.bias = nn.Parameter(_share(layers, "bias"), requires_grad=False)
    return merged  # type: ignore[no-any-return]


def _merged_weight(layers: Sequence[QuantLinear]) -> PackedWeight:
    first = layers[0].packed
    layout = first.layout._replace(n=sum(layer.out_features for layer in layers), block_rows=_merged_block_rows(first))
    if layout.tiled:
        codes, groups = _share(layers, "codes", dim=1), _share(layers, "groups", dim=1)
    else:  # whose few scales are copied, since one for a whole member becomes one for each of its channels
        codes, groups = _share(layers, "codes"), torch.cat([_scales_by_block(layer.packed) for layer in layers])
    channels = None if first.channels is None else torch.cat([layer.get_buffer("channels") for layer in layers])
    return first._replace(codes=codes, groups=groups, channels=channels, layout=layout)


def _merged_block_rows(pack: PackedWeight) -> int:
    is_per_tensor = not pack.layout.tiled and pack.groups.numel() == torch.float32.itemsize
    return 1 if is_per_tensor else pack.layout.block_rows


def _scales_by_block(pack: PackedWeight) -> Tensor:
    return pack.groups.expand(-(-pack.layout.n // _merged_block_rows(pack)), -1)


def _share(layers: Sequence[nn.Module], name: str, dim: int = 0) -> Tensor:
    """Joins the layers' tensors of this name, and leaves each with a view of its part."""
    parts = [getattr(layer, name) for layer in layers]
    whole = torch.cat([part.detach() for part in parts], dim)
    views = whole.split([part.shape[dim] for part in parts], dim)
    for layer, view in zip(layers, views, strict=True):
        leave_view(layer, name, view)
    return whole


def differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)
