"""One projection of all of a block's experts, as one packed weight.

As in merged.py, this owns the memory, and each expert's layers keep views of their part.
"""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qlinear.kernels import expert_plans, experts, ops
from qlinear.kernels.catalog import Gpu
from qlinear.kernels.expert_plans import Outline
from qlinear.kernels.experts import MOST_EXPERTS
from qlinear.kernels.families import Kernel, Shape
from qlinear.kernels.layout import BUFFERS, KERNEL_DTYPES, Layout, PackedWeight
from qlinear.kernels.tiling import STRIP
from qlinear.layers.dispatch import is_offloaded, weights_present
from qlinear.layers.gradients import FrozenExperts
from qlinear.layers.linear import QuantLinear
from qlinear.layers.merged import differ, input_difference
from qlinear.layers.views import leave_view
from qlinear.number_types import Number

Parts = Sequence[Sequence[Any]]  # each expert's layers that read one input: gate and up, or a single one


def obstacle(parts: Parts) -> str | None:
    """Why one weight would not be exactly these layers, if it would not."""
    layers = [layer for own in parts for layer in own]
    if not 0 < len(parts) <= MOST_EXPERTS:
        return f"there are {len(parts)}, and a block takes 1 to {MOST_EXPERTS}"
    if any(type(layer) is not QuantLinear for layer in layers):
        return "some of their layers are not plain QuantLinear"
    if any(layer._forward_hooks or layer._forward_pre_hooks for layer in layers):
        return "their layers have forward hooks"
    if differ([layer.codes.device for layer in layers]) or layers[0].codes.is_meta or any(map(is_offloaded, layers)):
        return "they are offloaded, or on several devices"
    return weight_obstacle([[layer.packed for layer in own] for own in parts]) or (
        "their biases differ in kind" if differ([getattr(layer.bias, "dtype", None) for layer in layers]) else None
    )


def weight_obstacle(parts: Sequence[Sequence[PackedWeight]]) -> str | None:
    if differ([(_kind(pack.layout), pack.width) for own in parts for pack in own]):
        return "their schemes or group sizes differ"
    meaning = next(filter(None, map(input_difference, parts)), None)
    return meaning and f"an expert's gate and up projection have different {meaning}"


def _kind(layout: Layout) -> Layout:
    """Without what depends on the values: whether zero points happen to be small, or a static one happens to be 0."""
    zero_type = Number.INT8.stored if layout.zeros is Number.INT4 else layout.zero_type
    return layout._replace(zero_type=zero_type, asymmetric=layout.asymmetric * (not layout.is_static))


def outline_of(parts: Sequence[Sequence[PackedWeight]]) -> Outline:
    """Each weight is padded to whole strips, and to whole blocks unless it is a single one."""
    packs, first = [pack for own in parts for pack in own], parts[0][0].layout
    one_block = first.block_rows >= first.n and not first.tiled
    unit = STRIP if one_block and first.group_size >= first.k else math.lcm(STRIP, first.block_rows)
    height = -(-first.n // unit) * unit
    layout = first._replace(
        n=height * len(parts[0]),
        block_rows=height if one_block else first.block_rows,
        zero_type=min(pack.layout.zero_type for pack in packs),  # the wider
        asymmetric=max(pack.layout.asymmetric for pack in packs),
    )
    return Outline(layout, packs[0].width, any(pack.columns is not None for pack in packs))


class GroupedLinear:
    def __init__(self, parts: Parts, block_size: int | None = None) -> None:
        """They must have no `obstacle`. Some of a block's experts get the kernels of all `block_size`, and its bits."""
        self.block_size = block_size or len(parts)
        self.layers: list[QuantLinear] = [layer for own in parts for layer in own]
        self.count, self.out_features = len(parts), self.layers[0].out_features
        self.is_invariant = _any_invariant(self.layers)
        self.outline = outline_of([[layer.packed for layer in own] for own in parts])
        layout = self.outline.layout._replace(n=self.outline.layout.n * self.count)
        with torch.inference_mode(False), torch.no_grad():
            self.packed, self.bias = _joined(self.layers, [own[0] for own in parts], layout)
        self._addresses = _addresses(self.layers)
        # Assigning to `.data` passes no dict. Trainers do so to a bias, and what moves a model takes its first codes.
        self._sentinels = [self.layers[0].codes, *(layer.bias for layer in self.layers if layer.bias is not None)]
        self._sentinel_addresses = [*map(Tensor.data_ptr, self._sentinels)]
        self._layout_text, self._plan = self.packed.layout.as_text(), ""
        self.kernel_dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES
        if self.packed.codes.is_cuda:
            with contextlib.suppress(ops.KernelsUnavailableError):  # raised again by the first call that needs them
                self._make_plan()

    @property
    def is_planned(self) -> bool:
        return bool(self._plan)

    def has_moved(self) -> bool:
        """Quick enough for every call."""
        return [*map(Tensor.data_ptr, self._sentinels)] != self._sentinel_addresses

    def holds(self, parts: Parts) -> bool:
        """Whether these are its layers, and their tensors still lie in its memory."""
        layers = [layer for own in parts for layer in own]
        is_same = layers == self.layers and _addresses(layers) == self._addresses
        return is_same and _any_invariant(layers) == self.is_invariant

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        """Its share of an op's."""
        if not self._plan and is_fused(x):
            self._make_plan()
        in_torch = self.is_invariant and not (x.is_cuda and x.dtype in self.kernel_dtypes)
        return *self.packed[:-1], self.bias, self._layout_text, experts.INVARIANT if in_torch else self._plan

    def __call__(self, rows: Tensor, index: Tensor) -> list[Tensor]:
        """Each part's product with the rows, of which `index` gives the experts. A row with none gets zeros."""
        run = FrozenExperts.apply if torch.is_grad_enabled() and rows.requires_grad else GroupedLinear.multiply
        products = run(self, rows.contiguous(), index.contiguous())
        return [part[:, : self.out_features] for part in products.chunk(len(self.layers) // self.count, 1)]

    def multiply(self, rows: Tensor, index: Tensor) -> Tensor:
        arguments = index[:, None], *self.arguments(rows), self.count
        return self.run(experts.routed_linear, experts.routed_linear_in_torch, rows, *arguments)[:, 0]

    def run(self, op: Any, reference: Any, x: Tensor, *arguments: Any) -> Tensor:
        if (x.is_cuda and x.dtype in self.kernel_dtypes) or x.is_cpu:
            return ops.call(op, x, *arguments)
        self.layers[0]._report_reference(is_fused(x))
        return reference(x, *arguments)  # type: ignore[no-any-return]

    def target(self) -> tuple[Gpu, Shape]:
        gpu = ops.describe_gpu(self.packed.codes.device.index)
        return gpu, self.outline.shape(gpu)

    def force(self, kernel: Kernel) -> None:
        """For tests and tuning."""
        self._plan = expert_plans.encode([(1, kernel)])

    def _make_plan(self) -> None:
        self._plan = expert_plans.encode(
            expert_plans.choose_kernels(*self.target(), self.block_size, self.is_invariant)
        )
        self.kernel_dtypes = self.packed.kernel_dtypes()
        ops.await_weights(self.packed.codes.device)


def fetched(parts: Parts, block_size: int) -> GroupedLinear | None:
    """Joins copies of these layers, which may be offloaded, on the device where they run."""

    def present(layer: Any) -> Any:
        if type(layer) is not QuantLinear or layer._forward_hooks or layer._forward_pre_hooks:
            return layer
        with weights_present(layer):
            copy = QuantLinear(layer.packed, layer.scheme, layer.bias, layer._float_dtype)
        copy.batch_invariant = layer.batch_invariant
        return copy

    copies = [[*map(present, own)] for own in parts]
    return None if obstacle(copies) else GroupedLinear(copies, block_size)


def most_direct_pairs(projections: Iterable[GroupedLinear | None]) -> int:
    if not (planned := [one for one in projections if one and one.is_planned]):
        return 0
    gpu, outlines = planned[0].target()[0], [one.outline for one in planned]
    return expert_plans.most_direct_pairs(
        gpu, outlines, planned[0].block_size, any(one.is_invariant for one in planned)
    )


def is_fused(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in KERNEL_DTYPES


def _joined(
    layers: Sequence[QuantLinear], firsts: Sequence[QuantLinear], layout: Layout
) -> tuple[PackedWeight, Tensor | None]:
    """`firsts` has one layer of each expert, whose column order and static range are the others' too."""
    height = layout.n // len(layers)
    if layout.tiled:
        codes, groups = (_share(layers, name, height // STRIP, dim=1) for name in ("codes", "groups"))
    else:
        codes, groups = _share(layers, "codes", height), _share(layers, "groups", height // layout.block_rows)
    has_exponents = layout.tiled and not layout.weights.is_fp4
    channels = _share(layers, "channels", height if has_exponents else height * torch.float32.itemsize)
    if (columns := _share(firsts, "columns", firsts[0].packed.width)) is not None:
        columns = columns.view(len(firsts), -1)
        columns[[layer.columns is None for layer in firsts]] = torch.arange(columns.shape[1]).to(columns)
    static = (
        _share(firsts, "input_range", 2 * torch.float32.itemsize).view(len(firsts), -1) if layout.is_static else None
    )
    return PackedWeight(codes, groups, channels, columns, static, layout), _share(layers, "bias", height)


def _share(layers: Sequence[nn.Module], name: str, length: int, dim: int = 0) -> Any:
    """Joins the layers' tensors of this name, each padded with zeros to `length`, and leaves each with a view."""
    parts = [getattr(layer, name) for layer in layers]
    if (like := next((part for part in parts if part is not None), None)) is None:
        return None
    whole = like.new_zeros(*like.shape[:dim], length * len(layers), *like.shape[dim + 1 :])
    for index, (layer, part) in enumerate(zip(layers, parts, strict=True)):
        if part is not None:
            leave_view(layer, name, whole.narrow(dim, index * length, part.shape[dim]).copy_(part))
    return whole


def _any_invariant(layers: Sequence[QuantLinear]) -> bool:
    return any(layer.batch_invariant for layer in layers)


def _addresses(layers: Sequence[QuantLinear]) -> list[int]:
    tensors = (getattr(layer, name) for layer in layers for name in (*BUFFERS, "bias"))
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
