"""Memory at fixed addresses, as a graph needs it, behind an ordinary DynamicCache.

The cache in use is copied into buffers once, and from then on holds views of them. Whatever else is done to it, such as
reordering beams, replaces those views, and the next step copies it in again.

While a cache lives there, steps only append, so no view of its keys and values changes. Before another moves in, the
last gets a copy. If any view is still held after that, it keeps its buffer, and a new one is made.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from qlinear.acceleration.caches import HEADS, Place, Slots, is_filled, state_places, window_of
from qlinear.acceleration.recorder import UnrecordableError

SHORTEST_SPAN = 256


def span_for(length: int) -> int:
    """The slots that a step attends over. Each span needs a graph of its own."""
    unit = max(SHORTEST_SPAN, 1 << length.bit_length() >> 2)
    return -(-length // unit) * unit


class Buffer:
    def __init__(self, like: Tensor, shape: tuple[int, ...]) -> None:
        self.memory = like.new_zeros(shape)
        self._lend()

    def take_back(self) -> bool:
        """Returns whether no view of the loan is left anywhere. If so, the memory is as new."""
        lent = StorageWeakRef(self.loan.untyped_storage())
        self._lend()
        if is_free := lent.expired():
            self.memory.zero_()  # a mask would not hide a stale NaN
        return is_free  # type: ignore[no-any-return]

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.untyped_storage().data_ptr() == self.memory.data_ptr()

    def _lend(self) -> None:
        """The same memory under another storage, which only the views for callers share."""
        self.loan: Tensor = from_dlpack(to_dlpack(self.memory))


class Shelf:
    """The buffers of the layers that keep the same tokens: all, or a window's. Recurrent states have one too."""

    def __init__(self, window: int | None, has_slots: bool) -> None:
        self.window, self.has_slots, self.start = window, has_slots, 0
        self.buffers: dict[Place, Buffer] = {}
        self._capacity = 0
        self._views: dict[Place, Tensor] = {}
        self._tenant: Callable[[], Any] = lambda: None

    def slots(self, past: int) -> Slots:
        """Once a window has run out of them, its tokens move back to the first."""
        count = span_for(past + 1)
        if self.window:
            most = self.window + max(SHORTEST_SPAN, self.window // 8)
            count = most if self.start else min(count, most)
        return Slots(self.window, self.start, count)

    def holds(self, cache: Any, past: int) -> bool:
        if cache is not self._tenant() or any(place.get(cache) is not view for place, view in self._views.items()):
            return False
        return not self.has_slots or past - self.start < self.slots(past).size <= self._capacity

    def move_in(self, cache: Any, places: list[Place], past: int, drop_graphs: Callable[[], None]) -> None:
        """One tensor at a time, so that the cache never exists twice. Graphs would keep the old buffers alive."""
        last, self._tenant, self._views, kept = self._tenant(), lambda: None, {}, 0
        if self.has_slots:
            kept = self._kept(past)
            if any(
                one.get(cache).shape[2] != kept or cache.layers[one.layer].get_seq_length() != past for one in places
            ):
                raise UnrecordableError("its cache's layers hold different numbers of tokens")
            self.start = past - kept
        count, old, self.buffers = self.slots(past).size, self.buffers, {}
        for place in places:
            shape = place.get(cache).shape
            shape = (*shape[:2], count, shape[3]) if self.has_slots else shape
            buffer = old.pop(place, None)
            if buffer is None or not self._reclaim(buffer, place, last, place.get(cache).dtype, shape):
                drop_graphs()
                buffer = Buffer(place.get(cache), shape)
            self.buffers[place] = buffer
            place.set(cache, (buffer.loan[:, :, :kept] if self.has_slots else buffer.loan[...]).copy_(place.get(cache)))
        self._capacity = min(one.memory.shape[2] for one in self.buffers.values()) if self.has_slots else 0
        self._tenant, self._views = weakref.ref(cache), {place: place.get(cache) for place in places}

    def seen(self, past: int) -> dict[Place, Tensor]:
        count = self.slots(past).size
        return {
            place: one.memory[:, :, :count] if self.has_slots else one.memory for place, one in self.buffers.items()
        }

    def extend(self, cache: Any, length: int) -> None:
        """Lets the cache see the token that a step has stored."""
        kept = self._kept(length)
        for place, buffer in self.buffers.items() if self.has_slots else ():
            layer = cache.layers[place.layer]
            self._views[place] = vars(layer)[place.name] = buffer.loan.narrow(2, length - kept - self.start, kept)
            if self.window:
                layer.cumulative_length = length

    def _kept(self, length: int) -> int:
        """How many of that many tokens the cache holds."""
        return min(length, self.window - 1) if self.window else length

    def _reclaim(self, buffer: Buffer, place: Place, last: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
        own = [*buffer.memory.shape]
        if self.has_slots:
            own[2] = min(own[2], shape[2])
        if (buffer.memory.dtype, own) != (dtype, [*shape]):
            return False
        if last is not None and place.layer < len(last.layers) and buffer.holds(place.get(last)):
            place.set(last, place.get(last).clone())
        return buffer.take_back()


def shelves_for(cache: Any, device: torch.device) -> dict[tuple[int | None, bool], list[Place]]:
    """The cache's tensors, by the arguments of their Shelf."""
    found: dict[tuple[int | None, bool], list[Place]] = {}
    for index, layer in enumerate(cache.layers):
        if is_filled(layer):
            found.setdefault((window_of(layer), True), []).extend(Place(index, name) for name in HEADS)
    if states := [place for place in state_places(cache) if place.get(cache).device == device]:
        found[None, False] = states
    return found
