"""Registers qlinear with transformers, lm-eval and PEFT once a program imports them, which would take seconds here."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

OLDEST_TRANSFORMERS = (5, 17)


def register() -> None:
    _after_import("transformers.quantizers", _register_quantizer)
    _after_import("transformers.modeling_utils", _override_model_methods)
    _after_import("peft.peft_model", _override_adapter_loading)
    _after_import("lm_eval.models", _register_model_type)
    _after_import("peft.tuners.tuners_utils", _register_layer_type)


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None or not transformers_is_recent():
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ImportError(f"this needs transformers {oldest} or later. Install it, or qlinear's [transformers] extra")


def transformers_is_recent() -> bool:
    version = importlib.import_module("transformers").__version__
    return tuple(int(part) for part in version.split(".")[:2]) >= OLDEST_TRANSFORMERS


def _register_quantizer() -> None:
    if transformers_is_recent():  # an older one must keep working beside us; using the integration says what is wrong
        importlib.import_module("qlinear.hf.quantizer")


def _override_model_methods() -> None:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    importlib.import_module("qlinear.plugins.transformers").teach(model_class)


def _override_adapter_loading() -> None:
    overrides = importlib.import_module("qlinear.plugins.transformers")
    overrides.override(sys.modules["peft.peft_model"].PeftModel, "load_adapter", overrides.load_whole_adapter)


def _register_model_type() -> None:
    registry = getattr(importlib.import_module("lm_eval.api.registry"), "model_registry", None)
    if registry is not None and "qlinear" not in registry:  # older releases have none
        registry.register("qlinear", target="qlinear.plugins.lm_eval:QlinearLM")


def _register_layer_type() -> None:
    tuner = getattr(sys.modules["peft.tuners.tuners_utils"], "BaseTuner", None)
    if hasattr(tuner, "inject_adapter"):  # or else PEFT will say that it does not support our layers
        importlib.import_module("qlinear.plugins.peft").teach(tuner)


def _after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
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
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
