"""A checkpoint's safetensors files: which they are, what their headers say, and reading one tensor at a time."""

import json
import re
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from qlinear.formats.settings import CheckpointError, read_json
from qlinear.formats.tensors import Entry, TensorSource

WEIGHTS, INDEX_SUFFIX = "model.safetensors", ".index.json"
MOST_INDEX_BYTES = 128 << 20
MAPPED_BYTES = 4 << 20

Fetch = Callable[[str], Path | None]  # from a file's name to its path, downloading it if need be


class TensorFiles(TensorSource):
    def __init__(self, paths: Iterable[Path], listing: Path) -> None:
        """`listing` is the index, or the only file: what a missing tensor is missing from."""
        self.listing = listing
        self.entries = {}
        self.paths: dict[str, Path] = {}
        self._handles = {}
        for path in paths:
            try:
                handle = self._handles[path] = safe_open(path, framework="pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{path}: {_damage(path) or error}") from None
            for name in handle.offset_keys():
                if name in self.entries:
                    raise self.error(name, f"is also in {path.name}")
                header = handle.get_slice(name)
                self.entries[name], self.paths[name] = Entry(header.get_dtype(), tuple(header.get_shape())), path

    def read(self, name: str) -> Tensor:
        """A large tensor is mapped, which is faster; and mapped alone, so that its pages go when it does."""
        path, large = self.paths[name], self.entries[name].nbytes >= MAPPED_BYTES
        try:
            handle = safe_open(path, framework="pt") if large else self._handles[path]
            return handle.get_tensor(name)  # type: ignore[no-any-return]
        except (SafetensorError, OSError) as error:
            raise self.error(name, f"cannot be read: {error}") from None

    def error(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.paths.get(name, self.listing)}: {name} {cause}")


def open_weights(fetch: Fetch, names: Iterable[str]) -> TensorFiles | None:
    """The first of these files that exists, either whole or as an index of shards."""
    for name in filter(is_plain_name, names):
        if (path := fetch(name)) and not _is_superseded(path):
            return TensorFiles([path], path)
        if path := next(filter(None, map(fetch, _indices_of(name))), None):
            return _open_shards(fetch, path)
    return None


def _indices_of(name: str) -> list[str]:
    """transformers puts a variant last in the name of its index."""
    variant = re.fullmatch(r"model\.(.+)\.safetensors", name)
    return [name + INDEX_SUFFIX, *([f"{WEIGHTS}.index.{variant[1]}.json"] if variant else [])]


def _is_superseded(path: Path) -> bool:
    """Saving one file, transformers removes older shards. Saving shards, it leaves an older file."""
    index = path.with_name(path.name + INDEX_SUFFIX)
    if path.is_symlink() or not index.exists() or not any(path.parent.glob(f"{path.stem}-*-of-*")):
        return False
    if path.stat().st_mtime > index.stat().st_mtime:
        raise CheckpointError(f"{path}: there are shards beside it too. Remove it or them, whichever is out of date")
    warnings.warn(
        f"qlinear: the shards beside {path} are newer, and are loaded. Remove it, or transformers will load it instead",
        stacklevel=1,
    )
    return True


def is_plain_name(name: object) -> bool:
    """Whether this names a safetensors file in the checkpoint's own folder."""
    return (
        isinstance(name, str)
        and name.endswith(".safetensors")
        and name.isprintable()
        and len(name.encode()) <= 240
        and not {"/", "\\"} & set(name)
    )


def _open_shards(fetch: Fetch, index: Path) -> TensorFiles:
    homes = read_json(index, MOST_INDEX_BYTES).get("weight_map", dict)
    for tensor, shard in homes.items():
        if not is_plain_name(shard):
            raise CheckpointError(
                f"{index}: {tensor} is said to be in {shard!r}, which is outside the checkpoint's folder or is not a "
                "safetensors file"
            )
    shards = sorted(set(homes.values()))
    with ThreadPoolExecutor(8) as pool:
        paths = dict(zip(shards, pool.map(fetch, shards), strict=True))
    for tensor, shard in homes.items():
        if paths[shard] is None:
            raise CheckpointError(f"{index}: {tensor} is said to be in {shard}, and that file is missing")
    files = TensorFiles(filter(None, paths.values()), index)
    for tensor, shard in homes.items():
        if tensor not in files.entries:
            raise CheckpointError(f"{paths[shard]}: {tensor} is missing, though {index.name} lists it here")
    return files


def _damage(path: Path) -> str | None:
    """What safetensors does not say about a file that it refuses."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if (start := file.read(8)) == b"version ":
            return "this is a Git LFS pointer, not the weights; run `git lfs pull`"
        length = int.from_bytes(start, "little")
        if 8 + length > size or length > MOST_INDEX_BYTES:
            return "the file is truncated within its header, or is not a safetensors file"
        try:
            header = json.loads(file.read(length))
            ends = sorted((entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__")
            cut = [name for end, name in ends if 8 + length + end > size]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None
    return f"the file is truncated: {cut[0]} and {len(cut) - 1} more tensors end beyond it" if cut else None
