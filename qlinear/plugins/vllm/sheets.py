"""The float weights that vLLM's layers seem to have while they load, which only note what is copied into them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qlinear.formats.base import CPU
from qlinear.kernels.layout import pack
from qlinear.kernels.packed import PackedLayer
from qlinear.plugins.vllm.parts import Part
from qlinear.plugins.vllm.stand_ins import NEXT_COLUMN, Ledger, StandIn, aten
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme
from qlinear.weight import QuantizedWeight

FLOAT, UNWRITTEN = -1, -2  # in place of a row's origin
RANDOM_STD = 0.02  # as transformers initializes a weight


class Sheet:
    """One weight of [..., K], seen as rows. It takes memory only once floats are written to it."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.name, self.k, self.device = name, shape[-1], torch.empty(0).device
        self.outline = torch.empty(shape, dtype=dtype, device="meta")
        self._origins = torch.full((self.outline.numel() // self.k,), UNWRITTEN, device=CPU)
        self._ledger: Ledger | None = None
        self._floats: Tensor | None = None

    @property
    def is_closed(self) -> bool:
        return not len(self._origins)

    @property
    def is_quantized(self) -> bool:
        return self._ledger is not None

    @property
    def unwritten(self) -> Tensor:
        return self._origins == UNWRITTEN

    def floats(self) -> Tensor:
        if self._floats is None:
            self._floats = torch.zeros_like(self.outline, device=self.device)
        return self._floats

    def parameter(self) -> Any:
        return nn.Parameter(Blank(self, self.outline), requires_grad=False)

    def require_written(self, is_lacking: Tensor) -> None:
        if is_lacking:
            raise ValueError(f"vLLM found no weights for {self.name}, or for a part of it, among the checkpoint's")

    def parts(self, *index: int | slice) -> list[Part]:
        """These rows, in as many parts as they have sources."""
        origins, parts, start = self._origins.view(self.outline.shape[:-1])[index], list[Part](), 0
        for own in origins.split((origins // NEXT_COLUMN).unique_consecutive(return_counts=True)[1].tolist()):
            if self._ledger and own[0] >= 0:
                parts.append(self._ledger.shard(own, self.k, self.device))
            else:
                parts.append(self.floats()[index][start : start + len(own)].clone())
            start += len(own)
        return parts

    def close(self) -> None:
        """vLLM keeps copies of a layer's first parameters, and through them this sheet."""
        self._origins, self._floats, self._ledger = self._origins.new_empty(0), None, None

    def note(self, view: Tensor, stand_in: StandIn) -> bool:
        """Whether it could, which takes whole rows on both sides."""
        origins = self._origins_of_whole_rows(view)
        if origins is None or view.shape != stand_in.shape or (starts := stand_in.row_starts()) is None:
            return False
        origins.copy_(starts)
        self._ledger = stand_in.ledger
        return True

    def floats_under(self, view: Tensor, writes: bool) -> Tensor:
        if self.is_closed:
            raise RuntimeError(f"vLLM uses the weight that {self.name} had while it loaded, which qlinear has replaced")
        if not view.numel():
            return torch.empty_like(view, device=self.device)
        if (origins := self._origins_of_whole_rows(view)) is None:
            span = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
            origins = self._origins[view.storage_offset() // self.k : (view.storage_offset() + span) // self.k + 1]
        if (origins >= 0).any():
            raise ValueError(
                f"vLLM's model computes with the weight of {self.name}, which is quantized. Skip it when quantizing"
            )
        if writes:
            origins.fill_(FLOAT)
        return self.floats().as_strided(view.shape, view.stride(), view.storage_offset())

    def _origins_of_whole_rows(self, view: Tensor) -> Tensor | None:
        offsets = (view.storage_offset(), *view.stride()[:-1])
        if (*view.shape[-1:], *view.stride()[-1:]) != (self.k, 1) or any(offset % self.k for offset in offsets):
            return None
        first, *strides = (offset // self.k for offset in offsets)
        return self._origins.as_strided(view.shape[:-1], strides, first)


class RandomSheet(Sheet):
    """For `--load-format dummy`. Unlike vLLM's own, which are all but zero, its weights draw a real model's power."""

    is_quantized = True

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, scheme: Scheme) -> None:
        super().__init__(name, shape, dtype)
        self._origins.zero_()
        self._scheme = scheme
        self._sample: QuantizedWeight | None = None

    def parameter(self) -> Any:
        """None that vLLM would fill."""
        return Blank(self, self.outline)

    def parts(self, *index: int | slice) -> list[Part]:
        """All must be of one height. Shuffling a sample is much quicker than quantizing each of many experts."""
        n = len(self.outline[index])
        if self._sample is None:
            floats = torch.randn(n, self.k, dtype=self.outline.dtype, device=self.device) * RANDOM_STD
            self._sample = quantize_weight(floats, self._scheme)
        codes = self._sample.values
        shuffled = codes.view(torch.uint8)[:, torch.randperm(self.k, device=self.device)].view(codes.dtype)
        return [PackedLayer(pack(replace(self._sample, values=shuffled), self._scheme), self._scheme)]

    def close(self) -> None:
        super().close()
        self._sample = None


class Blank(Tensor):
    """A view of a sheet, which vLLM's loaders slice and fill as they would a parameter."""

    sheet: Sheet
    outline: Tensor  # the same view of the sheet's
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, sheet: Sheet, outline: Tensor) -> "Blank":  # type: ignore[misc]
        geometry = outline.shape, outline.stride(), outline.storage_offset()
        blank = Tensor._make_wrapper_subclass(cls, *geometry, dtype=outline.dtype, device=sheet.device)
        blank.sheet, blank.outline = sheet, outline
        return blank

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Blank({self.sheet.name}, shape={list(self.shape)})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (first, *rest), kwargs, writes = args, kwargs or {}, op._schema.is_mutable
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first, cls):
            sheet, outline = first.sheet, first.outline
            if op.is_view and op is not aten.view.dtype:
                return tree_map_only(Tensor, lambda view: cls(sheet, view), op(outline, *rest, **kwargs))
            if kwargs.get("device") == outline.device:
                return op(outline, *rest, **kwargs)
            if op is aten.copy_.default and isinstance(rest[0], StandIn) and sheet.note(outline, rest[0]):
                return first
        args, kwargs = tree_map_only(
            cls, lambda one: one.sheet.floats_under(one.outline, writes and one is first), (args, kwargs)
        )
        result = op(*args, **kwargs)
        return first if writes else result
