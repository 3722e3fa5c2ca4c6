"""Registers qlinear with transformers, lm-eval and PEFT once a program imports them, which would take seconds here."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qlinear.hf import transformers_is_recent
from qlinear.hf.adapters import load_whole_adapter
from qlinear.plugins import peft
from qlinear.plugins import transformers as overrides


def _register_quantizer(_: Any) -> None:
    if transformers_is_recent():  # an older one must keep working beside us; using the integration says what is wrong
        importlib.import_module("qlinear.hf.quantizer")


def _register_model_type(_: Any) -> None:
    registry = getattr(importlib.import_module("lm_eval.api.registry"), "model_registry", None)
    if registry is not None and "qlinear" not in registry:  # older releases have none
        registry.register("qlinear", target="qlinear.plugins.lm_eval:QlinearLM")


def register() -> None:
    actions: dict[str, Callable[[Any], None]] = {
        "transformers.quantizers": _register_quantizer,
        "transformers.modeling_utils": lambda module: overrides.teach(module.PreTrainedModel),
        "peft.peft_model": lambda module: overrides.override(module.PeftModel, "load_adapter", load_whole_adapter),
        "peft.tuners.tuners_utils": lambda module: peft.teach(getattr(module, "BaseTuner", None)),
        "lm_eval.models": _register_model_type,
    }
    for name, action in actions.items():
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                # A new list, since another thread's import may be walking this one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
