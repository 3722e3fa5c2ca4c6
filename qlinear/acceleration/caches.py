"""What a cache holds, and the stand-ins for it that a model sees while it is recorded."""

import copy
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from qlinear.acceleration.recorder import Recorder, UnrecordableError
from qlinear.kernels import decoder

HEADS = ("keys", "values")


class Place(NamedTuple):
    """Where a cache keeps a tensor."""

    layer: int
    name: str
    key: Any = None  # if the attribute is a dict

    def get(self, cache: Any) -> Any:
        found = vars(cache.layers[self.layer]).get(self.name)
        return found if self.key is None else found.get(self.key)

    def set(self, cache: Any, tensor: Tensor) -> None:
        own = vars(cache.layers[self.layer])
        if self.key is None:
            own[self.name] = tensor
        else:
            own[self.name][self.key] = tensor


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if getattr(layer, "is_sliding", False) else None


def is_filled(layer: Any) -> bool:
    """With keys and values. A layer that shares another's stays empty."""
    return isinstance(layer, DynamicLayer) and layer.is_initialized and layer.keys.numel() > 0


def is_recurrent(cache: Any) -> bool:
    return any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers)


def was_reset(layer: Any) -> bool:
    """Whether it has recurrent states, but they do not count yet."""
    return isinstance(layer, LinearAttentionLayer) and layer.has_previous_state != layer.is_conv_states_initialized


def state_places(cache: Any) -> Iterator[Place]:
    """Of the recurrent layers' tensors, which a step changes in place."""
    for index, layer in enumerate(cache.layers):
        for name, value in vars(layer).items() if isinstance(layer, LinearAttentionLayer) else ():
            for key, one in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(one, Tensor) and name not in (*HEADS, "_sliding_window_tensor"):
                    yield Place(index, name, key)


def flags_of(cache: Any) -> Hashable:
    """All else that recurrent layers keep, such as whether they have a state yet."""

    def plain(value: Any) -> Hashable:
        return tuple(map(plain, value.values())) if isinstance(value, dict) else isinstance(value, Tensor) or str(value)

    recurrent = (layer for layer in cache.layers if isinstance(layer, LinearAttentionLayer))
    return tuple(plain(vars(layer) | {"cumulative_length": None}) for layer in recurrent)


class Growing:
    """For any number of new tokens. The record updates the real cache's layers, as the model would."""

    def __init__(self, cache: Any, past: int) -> None:
        self._cache, self.sizes = cache, {"past": past}
        self._lengths = [self._length(layer, past) for layer in cache.layers]
        self.kind: Any = tuple(
            (type(layer), window_of(layer), vars(layer).get("record_past"), length)
            for layer, length in zip(cache.layers, self._lengths, strict=True)
        )
        self.spans: list[str] = []  # the names of the sizes that count empty slots too. The first is the mask's

    def stand_in(self, recorder: Recorder) -> Any:
        twin, layers = _copy_of(self._cache), recorder.input(object())
        for index, (layer, length) in enumerate(zip(twin.layers, self._lengths, strict=True)):
            if length:
                for name in HEADS:
                    _, heads, _, columns = (own := getattr(layer, name)).shape
                    shape = recorder.sizes["batch"], heads, recorder.sizes[length], columns
                    setattr(layer, name, recorder.fake(own, shape))
                if window_of(layer):
                    layer.cumulative_length = recorder.sizes["past"]
            layer.update = functools.partial(_record_update, recorder, layers, index, layer)
        return twin

    def finish(self, twin: Any) -> None:
        pass

    def _length(self, layer: Any, past: int) -> str | None:
        """The name of the size of its keys."""
        if not is_filled(layer):
            return None
        name = "past" if layer.keys.shape[2] == past else f"kept_{window_of(layer)}"
        if self.sizes.setdefault(name, layer.keys.shape[2]) != layer.keys.shape[2] or layer.get_seq_length() != past:
            raise UnrecordableError("its cache's layers hold different numbers of tokens")
        return name


def _record_update(
    recorder: Recorder, layers: Any, index: int, layer: Any, keys: Any, values: Any, *_: Any, **__: Any
) -> Any:
    with recorder.paused():
        results = type(layer).update(layer, keys, values)
    if keys is None:
        return results
    return recorder.write(_update, (layers, index, keys, values), tuple(map(recorder.fake, results)))


def _update(layers: Sequence[Any], index: int, keys: Tensor, values: Tensor) -> Any:
    return layers[index].update(keys, values)


class Slots(NamedTuple):
    """The part of some layers' buffers that a step sees."""

    window: int | None
    start: int  # the token in the first slot
    size: int


class Fixed:
    """For one new token, on buffers. The record takes the count of past tokens as a tensor, and then `tensors`."""

    def __init__(
        self, cache: Any, slots: Sequence[Slots], tensors: dict[Place, Tensor], past: Tensor, span: int
    ) -> None:
        self._cache, self._tensors, self._past = cache, tensors, past
        self.sizes = {"span": span}
        for one in slots:
            self.sizes |= {f"start_{one.window}": one.start, f"slots_{one.window}": one.size}
        layers = tuple((type(layer), window_of(layer)) for layer in cache.layers)
        dims = tuple((place, one.dtype, self._dims(place)) for place, one in tensors.items())
        self.kind: Any = layers, dims, flags_of(cache)
        self.spans = ["span", *(f"slots_{one.window}" for one in slots)]

    def stand_in(self, recorder: Recorder) -> Any:
        twin, sizes = _copy_of(self._cache), recorder.sizes
        past = recorder.input(recorder.fake(self._past))
        for place in state_places(twin):  # any that is no input must not be used
            place.set(twin, recorder.fake(place.get(twin)))
        self._inputs = {
            place: recorder.input(recorder.fake(one, [sizes.get(dim, dim) for dim in self._dims(place)]))  # type: ignore[arg-type]
            for place, one in self._tensors.items()
        }

        @functools.cache
        def slot_in(window: int | None) -> Any:
            return past - sizes[f"start_{window}"] if self.sizes[f"start_{window}"] else past

        for index, layer in enumerate(twin.layers):
            if isinstance(layer, DynamicLayer):
                buffers = [self._inputs.get(Place(index, name)) for name in HEADS]
                _FixedLayer(recorder, window_of(layer), buffers, past, slot_in).install(layer)
        for place, fake in self._inputs.items():
            if place.name not in HEADS:
                place.set(twin, fake)
        self._flags = flags_of(twin)
        return twin

    def finish(self, twin: Any) -> None:
        """Where the model has put a new tensor in a state's place, the record copies it there."""
        for place, fake in self._inputs.items():
            if place.name not in HEADS and (found := place.get(twin)) is not fake:
                fake.copy_(found)
        if flags_of(twin) != self._flags:
            raise UnrecordableError("a step changes more of its cache than tensors")

    def _dims(self, place: Place) -> tuple[str | int, ...]:
        shape = self._tensors[place].shape
        if place.name in HEADS:
            return "batch", shape[1], f"slots_{window_of(self._cache.layers[place.layer])}", shape[3]
        return ("batch", *shape[1:]) if len(shape) > 1 else tuple(shape)


class _FixedLayer:
    """Answers as one of transformers' static layers would."""

    def __init__(self, recorder: Recorder, window: int | None, buffers: list[Any], past: Tensor, slot_in: Any) -> None:
        self._recorder, self._window, self._buffers = recorder, window, buffers
        self._past, self._slot_in, self._is_updated = past, slot_in, False

    def install(self, layer: Any) -> None:
        methods = {name: getattr(self, name) for name in ("update", "get_seq_length", "get_mask_sizes")}
        vars(layer).update(methods, keys=None, values=None)  # which would show one example's length
        vars(layer).pop("cumulative_length", None)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        if self._is_updated or self._buffers[0] is None or keys.shape[2] != 1:
            raise UnrecordableError("a step does not add exactly one token to each layer of its cache")
        self._is_updated, slot, recorder = True, self._slot_in(self._window), self._recorder
        return tuple(
            recorder.write(decoder.store, (buffer, new.to(buffer.dtype), slot), recorder.fake(buffer))
            for buffer, new in zip(self._buffers, (keys, values), strict=True)
        )

    def get_seq_length(self) -> Tensor | int:
        return 0 if self._buffers[0] is None else self._past + 1 if self._is_updated else self._past

    def get_mask_sizes(self, _: Any) -> tuple[Any, Any]:
        sizes = self._recorder.sizes
        return sizes.get(f"slots_{self._window}", 1), sizes.get(f"start_{self._window}", 0)


def _copy_of(cache: Any) -> Any:
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        own = vars(layer)
        own.update({name: dict(value) for name, value in own.items() if isinstance(value, dict)})
    return twin
