"""Registers the quantizer with transformers once a program imports that, which would take seconds to do here."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

REGISTRY, QUANTIZER = "transformers.quantizers", "qlinear.integrations.quantizer"
OLDEST_TRANSFORMERS = (5, 17)


def register_with_transformers() -> None:
    if REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None or not transformers_is_recent():
        raise ImportError(
            "this needs transformers {}.{} or later. Install it, or qlinear's [transformers] extra".format(
                *OLDEST_TRANSFORMERS
            )
        )


def transformers_is_recent() -> bool:
    version = importlib.import_module("transformers").__version__
    return tuple(int(part) for part in version.split(".")[:2]) >= OLDEST_TRANSFORMERS


def _register() -> None:
    if transformers_is_recent():  # an older one must keep working beside us; using the integration says what is wrong
        importlib.import_module(QUANTIZER)


class _Watcher:
    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
