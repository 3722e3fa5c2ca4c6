"""Writes safetensors shards a tensor at a time."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qlinear.checkpoints.files import INDEX_SUFFIX, WEIGHTS
from qlinear.formats.tensors import DTYPE_NAMES

SHARD_BYTES = 5 << 30
COPY_BYTES = 1 << 22


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: int = SHARD_BYTES) -> dict[str, int]:
    """Returns each tensor's size in bytes. The safetensors library would need a whole shard in memory."""
    shards = [_Shard(folder / "0")]
    try:
        for name, tensor in tensors:
            if shards[-1].size and shards[-1].size + tensor.nbytes > limit:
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
    sizes = {name: size for shard in shards for name, (*_, size) in shard.entries.items()}
    if len(shards) > 1:
        listing = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / (WEIGHTS + INDEX_SUFFIX)).write_text(json.dumps(listing, indent=2) + "\n")
    return sizes


class _Shard:
    """A file's header comes first but is known last, so the tensors wait in a spool."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, 0
        self.entries: dict[str, tuple[torch.dtype, list[int], int, int]] = {}  # ..., and offset and size in the spool
        self.spool = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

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
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [end, end := end + size]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self.spool, self.path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for *_, offset, size in map(self.entries.__getitem__, names):
                self.spool.seek(offset)
                for done in range(0, size, COPY_BYTES):
                    file.write(self.spool.read(min(COPY_BYTES, size - done)))
