"""What `QuantLinear.weight` returns, for model code written against nn.Linear."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_any, tree_map_only

READ_ONLY = (
    "QuantLinear.weight is read-only. Change the float layer, then quantize it with QuantLinear.from_float. "
    "To merge an adapter, use merge_and_unload(), which makes its layers float"
)


class WeightView(Tensor):
    """A read-only float weight that holds no data.

    Its shape, dtype and device cost nothing, and those are all that most models read (T5, for one).
    Computing with it dequantizes the layer for that one operation, and says so.
    """

    dequantizer: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, dequantizer: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "WeightView":  # type: ignore[misc]
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.dequantizer = dequantizer
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError(READ_ONLY)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(READ_ONLY)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """Slices are read-only too: a write to a slice of the dequantized copy would be lost."""

        def compute() -> Any:
            return view(self.dequantizer().to(self.dtype))

        def stand_in(like: Tensor, values: Callable[[], Tensor]) -> WeightView:
            return WeightView(lambda: values().contiguous(), like.shape, like.dtype, self.device)

        outline = view(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        if isinstance(outline, Tensor):
            return stand_in(outline, compute)
        parts = functools.cache(compute)  # or a loop over rows would expand the layer for each
        return [stand_in(like, lambda index=index: parts()[index]) for index, like in enumerate(outline)]  # type: ignore[misc]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op.is_view and isinstance(args[0], cls):
            return args[0]._viewed(lambda whole: op(whole, *args[1:], **kwargs or {}))
        if op._schema.is_mutable and tree_any(lambda one: isinstance(one, cls), (kwargs or {}).get("out", args[0])):
            raise RuntimeError(READ_ONLY)
        warnings.warn(
            "qlinear: code computes with QuantLinear.weight, which expands the layer to floats each time. "
            "Call the layer instead, or keep it float with quantize_model(..., skip=[...]).",
            stacklevel=2,
        )
        args, kwargs = tree_map_only(cls, lambda view: view.dequantizer().to(view.dtype), (args, kwargs or {}))
        return op(*args, **kwargs)
