"""Writes a checkpoint folder a tensor at a time, so that it appears whole or not at all."""

import json
import os
import re
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qlinear.formats.files import DTYPES, INDEX_SUFFIX, WEIGHTS

SHARD_BYTES = 5 << 30
COPY_BYTES = 1 << 22
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def check_target(target: Path, overwrite: bool = False, source: Path | None = None) -> None:
    if not target.exists():
        return
    if not target.is_dir() or any(target.iterdir()):
        _check_replaceable(target, overwrite, source)
    # The new folder takes the old one's place by renaming, and that is the very last step.
    if os.path.ismount(target.resolve()):
        raise FileExistsError(f"{target} is a mount point, which cannot be replaced; name a new folder inside it")
    if Path.cwd().is_relative_to(target.resolve()):
        raise FileExistsError(f"{target} is or holds the current folder, which would vanish; run this from outside it")


def _check_replaceable(target: Path, overwrite: bool, source: Path | None) -> None:
    if source is not None and source.resolve().is_relative_to(target.resolve()):
        raise FileExistsError(f"{target} is or holds the input; choose another folder")
    if not overwrite:
        raise FileExistsError(f"{target} exists and is not an empty folder; choose another, or pass --overwrite")
    config = target / "config.json"
    if not config.is_file() or not re.search(rb'"quantization_config"\s*:\s*\{\s*"', config.read_bytes()):
        raise FileExistsError(f"{target} is not a quantized checkpoint, so it is not overwritten")


@contextmanager
def new_folder(target: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yields a folder beside `target`, and renames it once the block has ended well."""
    target = target.resolve()
    check_target(target, overwrite)
    staging, old = (target.with_name(f".{target.name}.{secrets.token_hex(4)}.{kind}") for kind in ("partial", "old"))
    staging.mkdir(parents=True)
    try:
        with _terminating_gracefully():
            yield staging
            check_target(target, overwrite)
            if target.exists():
                target.rename(old)
            staging.rename(target)
    except OSError as error:
        if error.errno is not None and error.filename is None:  # such as a full disk
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (staging, old):
            shutil.rmtree(leftover, ignore_errors=True)


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES) -> int:
    """Returns the tensors' size in bytes. The safetensors library would need a whole shard in memory."""
    shards = [_Shard(folder / "0")]
    try:
        for name, tensor in tensors:
            if shards[-1].size and shards[-1].size + tensor.nbytes > shard_bytes:
                shards[-1].finish()
                shards.append(_Shard(folder / str(len(shards))))
            shards[-1].add(name, tensor)
        shards[-1].finish()
    finally:
        shards[-1].spool.close()

    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        final = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard.path.rename(folder / final)
        homes |= dict.fromkeys(shard.entries, final)
    total = sum(shard.size for shard in shards)
    if len(shards) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / (WEIGHTS + INDEX_SUFFIX)).write_text(json.dumps(listing, indent=2) + "\n")
    return total


class _Shard:
    """A file's header comes first but is known last, so the tensors wait in a spool."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self.entries: dict[str, tuple[torch.dtype, list[int], int, int]] = {}  # ..., and offset and size in the spool
        self.spool = path.with_suffix(".spool").open("w+b")

    def add(self, name: str, tensor: Tensor) -> None:
        self.entries[name] = (tensor.dtype, list(tensor.shape), self.size, tensor.nbytes)
        flat = tensor.contiguous().as_strided([tensor.numel()], [1])  # one element is contiguous with any stride
        self.size += self.spool.write(flat.view(torch.uint8).numpy().data)

    def finish(self) -> None:
        names = sorted(self.entries, key=lambda name: -self.entries[name][0].itemsize)  # which aligns them all
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in names:
            dtype, shape, _, size = self.entries[name]
            header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [end, end := end + size]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self.spool, self.path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for *_, offset, size in map(self.entries.__getitem__, names):
                self.spool.seek(offset)
                for done in range(0, size, COPY_BYTES):
                    file.write(self.spool.read(min(COPY_BYTES, size - done)))
            file.flush()
            os.fsync(file.fileno())
        Path(self.spool.name).unlink()


@contextmanager
def _terminating_gracefully() -> Iterator[None]:
    """Lets `kill` or a closed terminal clean up as Ctrl-C does, unless the program has a handler of its own."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    ours = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
