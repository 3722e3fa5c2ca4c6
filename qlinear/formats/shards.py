"""Writes a checkpoint folder a shard at a time, so that it appears whole or not at all."""

import json
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from qlinear.formats.files import INDEX_SUFFIX, WEIGHTS

SHARD_BYTES = 2 << 30


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yields a folder beside `target`, and renames it once the block has ended well."""
    target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists and is not an empty folder; remove it, or choose another name")
    staging = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int = SHARD_BYTES) -> int:
    """Returns the tensors' size in bytes."""
    written: list[list[str]] = []
    total = 0
    for shard in _batched(tensors, shard_bytes):
        path = folder / f"{len(written)}.safetensors"
        try:
            save_file(shard, path, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write in {folder.parent}: {error}") from None
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
        total += sum(tensor.nbytes for tensor in shard.values())
        written.append(list(shard))
        shard.clear()

    homes: dict[str, str] = {}
    for index, names in enumerate(written):
        final = WEIGHTS if len(written) == 1 else f"model-{index + 1:05}-of-{len(written):05}.safetensors"
        (folder / f"{index}.safetensors").rename(folder / final)
        homes |= dict.fromkeys(names, final)
    if len(written) > 1:
        listing = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / (WEIGHTS + INDEX_SUFFIX)).write_text(json.dumps(listing, indent=2) + "\n")
    return total


def _batched(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > most_bytes:
            yield batch
            batch, size = {}, 0
        batch[name] = tensor
        size += tensor.nbytes
    yield batch
