"""`qlinear.enable`: tools that take only a path load quantized checkpoints through qlinear.

Pipelines, the Auto classes and PEFT's all end in a model class's `from_pretrained`, so that is where it steps in.
"""

import functools
import os
import warnings
from typing import Any

from transformers import PreTrainedModel

from qlinear import private_names
from qlinear.checkpoints.discovery import QUANTIZATION_KEYS, take_quantization
from qlinear.checkpoints.packed import VERSION_KEY
from qlinear.checkpoints.read import HUB_KEYWORDS, adapted_base, fetcher
from qlinear.checkpoints.registry import READERS, method_of, reader_for
from qlinear.formats.settings import CheckpointError, read_json
from qlinear.hf import load
from qlinear.hf.quantizer import METHOD, QuantizationConfig

_is_enabled = False


def enable() -> None:
    """Makes transformers' and PEFT's `from_pretrained`, and `pipeline`, load every supported checkpoint with qlinear.

    Float checkpoints and other kinds load as before. `disable` undoes it.
    """
    global _is_enabled
    _step_in()
    _is_enabled = True


def disable() -> None:
    """Undoes `enable`. Models that are loaded already stay as they are."""
    global _is_enabled
    _is_enabled = False


@functools.cache
def _step_in() -> None:
    """For good, since another library may wrap this in turn."""
    original = PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        name = pretrained_model_name_or_path
        if not _is_enabled or arguments or not _is_for_qlinear(name, keywords):
            return original(cls, name, *arguments, **keywords)
        adapter, adapter_keywords = private_names.take_callers_keywords(keywords)
        adapter_name = keywords.pop("adapter_name", "default")
        loaded = load.from_pretrained(name, model_class=cls, **keywords)
        if adapter is not None and adapter != name:  # an Auto class was given an adapter, and found its base
            model = loaded[0] if keywords.get("output_loading_info") else loaded
            model.load_adapter(os.fspath(adapter), adapter_name, adapter_kwargs=adapter_keywords)
        return loaded

    PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def _is_for_qlinear(name: Any, keywords: dict[str, Any]) -> bool:
    """Not if the caller asks for another way of loading, as qlinear's own call of transformers does too."""
    asks_for_another = not isinstance(keywords.get("quantization_config"), QuantizationConfig | None)
    if name is None or asks_for_another or keywords.get("gguf_file"):
        return False
    hub = {key: keywords[key] for key in HUB_KEYWORDS if key in keywords}
    try:
        name, hub = adapted_base(name, hub) or (os.fspath(name), hub)
        fetch = fetcher(name, hub)
        if (path := fetch("config.json")) is None:
            return False
        config = read_json(path)
        is_saved_from_memory = method_of(config.section(QUANTIZATION_KEYS[0])) == METHOD
        settings = take_quantization(config, fetch)
        if settings is None or not (VERSION_KEY in settings or method_of(settings) in READERS):
            return is_saved_from_memory
        reader_for(settings)
    except OSError:  # for transformers to report
        return False
    except CheckpointError as error:
        warnings.warn(f"qlinear: this checkpoint is left to transformers, since {error}", stacklevel=3)
        return False
    return True
