"""Keeps the finished parts of a calibration on disk, so that an interrupted run can go on from them."""

import hashlib
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qlinear.activations import StaticRange, activations_of
from qlinear.checkpoints.folders import PARTIAL
from qlinear.formats.base import CPU
from qlinear.offline.block import Result, Target
from qlinear.plain import PlainLayer
from qlinear.weight import QuantizedWeight


class Progress:
    def __init__(self, target: Path) -> None:
        target = target.resolve()
        label = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]  # the name itself may be too long
        places = [home / f".qlinear-blocks-{label}{PARTIAL}" for home in (target.parent, target)]
        # As with the new files, the parent of an existing folder may be another file system, or not ours to write.
        self.folder = places[target.exists() and not places[0].exists()]
        self.resumed: list[str] = []
        self._digest = hashlib.sha256()

    def depend_on(self, *facts: Any) -> None:
        """What is saved from now on is found only by a run that has given the same facts."""
        self._digest.update(repr(facts).encode())

    def once(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        if (value := self._load(name, CPU)) is None:
            self._save(name, value := make())
        return value  # type: ignore[no-any-return]

    def load_block(self, prefix: str, targets: Mapping[str, Target], device: torch.device) -> dict[str, Result]:
        results = {}
        for name, (weight, static, *errors) in (self._load(prefix, device) or {}).items():
            scheme = targets[name].scheme
            activations = activations_of(scheme, static and StaticRange(*static))
            results[name] = Result(PlainLayer(scheme.weights, QuantizedWeight(**weight), activations), *errors)
        self.resumed += [prefix] * bool(results)
        return results

    def save_block(self, prefix: str, results: Mapping[str, Result]) -> None:
        def as_tuple(result: Result) -> tuple[Any, ...]:
            (_, weight, activations), *errors = result
            return vars(weight), activations and activations.static and tuple(activations.static), *errors

        self._save(prefix, {name: as_tuple(result) for name, result in results.items()})

    def _load(self, name: str, device: torch.device) -> Any:
        return torch.load(path, device, weights_only=True) if (path := self._path(name)).exists() else None

    def _save(self, name: str, value: Any) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        for outdated in self.folder.glob(f"*-{name}.pt"):
            outdated.unlink()
        with (unfinished := self.folder / "unfinished").open("wb") as file:
            torch.save(value, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self._path(name))

    def _path(self, name: str) -> Path:
        return self.folder / f"{self._digest.hexdigest()[:32]}-{name}.pt"


@contextmanager
def keeping_progress(target: Path) -> Iterator[Progress]:
    progress = Progress(target)
    try:
        yield progress
    except BaseException:
        if progress.folder.exists():
            message = (
                f"qlinear: the finished blocks are in {progress.folder}. Run the same again to resume, or delete it"
            )
            warnings.warn(message, stacklevel=1)
        raise
    shutil.rmtree(progress.folder, ignore_errors=True)
