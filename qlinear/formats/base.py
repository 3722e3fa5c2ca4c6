"""What every format builds on: one module's tensors in a checkpoint, and the interfaces of readers and writers."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from qlinear.activations import StaticRange, static_range
from qlinear.formats.settings import CheckpointError
from qlinear.formats.tensors import FLOATS, Entry, TensorSource
from qlinear.notices import Notices
from qlinear.number_types import Number
from qlinear.plain import PlainLayer
from qlinear.scheme import Scheme, count_of
from qlinear.weight import QuantizedWeight, stored_floats

Shape = tuple[int, ...]
CPU = torch.device("cpu")
ONE_NUMBER: tuple[Shape, ...] = ((), (1,), (1, 1))


def is_head(name: str) -> bool:
    return name.rpartition(".")[2] in ("lm_head", "embed_out")


def is_usually_float(name: str) -> bool:
    """A head or a router."""
    return is_head(name) or name.rpartition(".")[2] in ("gate", "router", "shared_expert_gate")


class Layer(Protocol):
    """A PlainLayer, or one in a form of its format's own."""

    def to_plain(self) -> PlainLayer: ...


@dataclass
class StoredModule:
    """The tensors under one prefix, which should make an [n, k] weight. They are named by their suffixes."""

    source: TensorSource
    prefix: str
    name: str  # in the model, which may differ
    classes: tuple[str, ...]  # that a config may call it by
    n: int
    k: int
    claimed: set[str] = field(default_factory=set)  # full names of the tensors that are accounted for

    def entry(self, suffix: str) -> Entry | None:
        return self.source.entries.get(f"{self.prefix}.{suffix}")

    def error(self, suffix: str, cause: str) -> CheckpointError:
        return self.source.error(f"{self.prefix}.{suffix}", cause)

    def claim(self, suffix: str, dtypes: Collection[str], *shapes: Shape, why: str = "") -> None:
        """Checks a tensor's header. `why` says what in the config calls for it."""
        entry = self.entry(suffix)
        if entry is None:
            raise self.error(suffix, "is missing" + (why and f"; the config calls for {why}"))
        if entry.dtype not in dtypes or entry.shape not in shapes:
            wanted = f"{' or '.join(dtypes)} {list(shapes[0])}"
            raise self.error(
                suffix, f"is {entry}, but a [{self.n}, {self.k}] layer{why and f' with {why}'} needs {wanted}"
            )
        self.claimed.add(f"{self.prefix}.{suffix}")

    def recipe(self, kind: Number, codes: str, read: Callable[[torch.device], Layer]) -> "Recipe":
        """To be called once all is claimed. `codes` is the suffix of the weight itself."""
        others = (self.source.entries[name] for name in self.claimed - {f"{self.prefix}.{codes}"})
        size = self.n * self.k * kind.bits // 8 + sum(entry.nbytes for entry in others)
        return Recipe(kind, size, codes, read)

    def read(self, suffix: str, device: torch.device) -> Tensor:
        return self.source.read(f"{self.prefix}.{suffix}").to(device, copy=True)  # so that no layer depends on a file

    def read_floats(self, suffix: str, device: torch.device, view: torch.dtype | None = None) -> Tensor:
        tensor = self.read(suffix, CPU)
        with self.blame(suffix):
            return stored_floats(tensor if view is None else tensor.view(view), "its values").to(device)

    def read_g_idx(self, suffix: str, group_size: int, device: torch.device) -> Tensor | None:
        """None if the columns are in plain order."""
        g_idx, groups = self.read(suffix, CPU).long(), count_of(self.k, group_size)
        if not 0 <= int(g_idx.min()) <= int(g_idx.max()) < groups:
            raise self.error(suffix, f"spans {int(g_idx.min())}..{int(g_idx.max())}, but there are {groups} groups")
        if groups == 1 or torch.equal(g_idx, torch.arange(self.k, device=CPU) // group_size):
            return None
        if (largest := int(g_idx.bincount().max())) > group_size:
            raise self.error(suffix, f"puts {largest} columns in one group, but the config says {group_size}")
        return g_idx.to(device)

    def claim_static_range(self, scale: str) -> None:
        self.claim(scale, FLOATS, *ONE_NUMBER, why="static activations")

    def read_static_range(self, scale: str, zero: Tensor | None = None) -> StaticRange:
        step = self.read(scale, CPU)
        with self.blame(scale):
            return static_range(step, zero)

    @contextmanager
    def blame(self, suffix: str) -> Iterator[None]:
        """Names the file and the tensor in errors about its values."""
        try:
            yield
        except CheckpointError:
            raise
        except ValueError as error:
            raise self.error(suffix, f"is invalid: {error}") from None


class Recipe(NamedTuple):
    """A layer whose headers are sound. Its values are checked as they are read."""

    kind: Number
    size: int  # roughly, in bytes, once loaded
    codes: str
    read: Callable[[torch.device], Layer]


class Stacks(NamedTuple):
    """How a format stores all of a block's experts in one tensor."""

    roles: Mapping[str, str]  # from what follows a stack's name to a single layer's suffix. The codes come first
    order: Literal["either", "the model's", "outputs first"]  # of N and K
    block_rows: int = 1  # that share a scale, or 1 where the scales' shape says that


class Reader(ABC):
    """Built from a quantization config. The tensors say which modules are quantized, and the config says how."""

    name: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]  # suffixes that only a quantized module has
    promises_layers = True  # or else the config quantizes no weight at all
    stacks: Stacks | None = None

    @functools.cached_property
    def notices(self) -> Notices:
        return Notices()

    @abstractmethod
    def prepare(self, module: StoredModule) -> Recipe: ...

    def described_scheme(self, layer: str) -> Scheme | None:
        """What the config alone says of a linear layer, which is enough for random weights. None stands for float."""
        raise CheckpointError(f"only the tensors of a {self.name} checkpoint show its layers' schemes")


class UnfitError(ValueError):
    """A format cannot hold a layer exactly. The message describes the layer's property."""


class Writer(ABC):
    name: ClassVar[str]

    def __init__(self) -> None:
        self.notices = Notices()

    def write(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        """On the CPU, by full name."""
        try:
            return {f"{name}.{suffix}": one.contiguous().cpu() for suffix, one in self.tensors(name, layer).items()}
        except UnfitError as error:
            raise UnfitError(f"{self.name} cannot hold {name} exactly, since it has {error}") from None

    @abstractmethod
    def tensors(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        """By suffix. Raises UnfitError."""

    @abstractmethod
    def settings(self, float_layers: list[str], aliases: Mapping[str, list[str]]) -> dict[str, Any]:
        """The quantization config of the layers written so far. `aliases` has their names in other classes."""


def integer_zeros(layer: PlainLayer, weight: QuantizedWeight) -> Tensor | None:
    """The zero points of `weight`, for a format that stores them as it does the layer's codes."""
    if weight.zeros is None:
        return None
    codes = weight.zeros.round().clamp(layer.kind.low, layer.kind.high).to(torch.int8)
    if not torch.equal(codes.float(), weight.zeros.float()):
        raise UnfitError(f"zero points that are not {layer.kind} numbers")
    return codes
