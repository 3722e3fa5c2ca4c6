"""Puts a checkpoint into a folder whole or not at all, and leaves the folder's other files alone."""

import functools
import operator
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qlinear.checkpoints.discovery import SIDE_CONFIGS
from qlinear.checkpoints.files import INDEX_SUFFIX, MOST_INDEX_BYTES, WEIGHTS, is_plain_name
from qlinear.formats.settings import CheckpointError, read_json

CONFIG, PARTIAL = "config.json", ".partial"
SHARD = "-?????-of-?????.safetensors"


def check_target(target: Path, overwrite: bool = False, source: Path | None = None) -> None:
    if not target.exists() or (target.is_dir() and all(path.suffix == PARTIAL for path in target.iterdir())):
        return
    if source is not None and source.resolve().is_relative_to(target.resolve()):
        raise FileExistsError(f"{target} is or holds the input; choose another folder")
    if not overwrite:
        raise FileExistsError(f"{target} exists and is not an empty folder; choose another, or pass --overwrite")
    config = target / CONFIG
    if not config.is_file() or not re.search(rb'"quantization_config"\s*:\s*\{\s*"', config.read_bytes()):
        raise FileExistsError(f"{target} is not a quantized checkpoint, so it is not overwritten")


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """Those that a loader would take for the folder's weights, or for a description of them."""
    if variant is not None:
        patterns = [f"model.{variant}.safetensors", f"model.{variant}{SHARD}", f"{WEIGHTS}.index.{variant}.json"]
        return [path for pattern in patterns for path in folder.glob(pattern)]
    patterns = [WEIGHTS, f"model{SHARD}", WEIGHTS + INDEX_SUFFIX, "gptq_model-*.safetensors*", *SIDE_CONFIGS]
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    with suppress(CheckpointError, FileNotFoundError):
        homes = read_json(folder / (WEIGHTS + INDEX_SUFFIX), MOST_INDEX_BYTES).get("weight_map", dict)
        found |= {folder / shard for shard in homes.values() if is_plain_name(shard)}
    return sorted(found)


@contextmanager
def staged(target: Path, outdated: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """Yields an empty folder, whose files go into `target` once the block has ended well.

    Given that folder, `outdated` says which of the target's files they replace, beside those of the same names.
    """
    label, target = Path(os.path.abspath(target)).name, target.resolve()  # noqa: PTH100
    target.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can enter this, and it lies on the target's file system.
    private = Path(tempfile.mkdtemp(PARTIAL, ".qlinear-", target if target.exists() else target.parent))
    new, old = private / "new" / label, private / "old"  # a push to the hub takes its name from the folder
    try:
        with _terminating_gracefully():
            new.mkdir(parents=True)
            yield new
            files = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
            for name in files:
                with (new / name).open("rb") as file:
                    os.fsync(file.fileno())
            if private.parent == target:
                _exchange(target, new, old, files, [path.relative_to(target) for path in outdated(new)])
            else:
                new.rename(target)
        shutil.rmtree(private)
    except OSError as error:
        if error.errno is not None and error.filename is None:  # such as a full disk
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        if not any(path.is_file() for path in old.rglob("*")):  # or else they could not be put back
            shutil.rmtree(private, ignore_errors=True)


def _exchange(target: Path, new: Path, old: Path, files: list[Path], outdated: list[Path]) -> None:
    """config.json leaves first and arrives last, so that not even a crash leaves a mixture that loads."""
    leaving = [name for name in {*files, *outdated} if (target / name).is_file() or (target / name).is_symlink()]
    modes = {name: (target / name).stat().st_mode for name in leaving if (target / name).exists()}
    strictest = functools.reduce(operator.and_, modes.values(), 0o777) | 0o600
    for name in files:
        (new / name).chmod((new / name).stat().st_mode & modes.get(name, strictest) & 0o777)
    moves = [(target / name, old / name) for name in sorted(leaving, key=lambda name: str(name) != CONFIG)]
    moves += [(new / name, target / name) for name in sorted(files, key=lambda name: str(name) == CONFIG)]
    begun = []
    try:
        for origin, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((origin, destination))
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(begun):
            if not os.path.lexists(origin):
                destination.rename(origin)
        raise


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
