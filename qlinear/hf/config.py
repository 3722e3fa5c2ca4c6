"""From a checkpoint's config.json to a transformers config and an empty model, within limits."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

from qlinear import private_names
from qlinear.checkpoints.read import HUB_KEYWORDS, Checkpoint
from qlinear.formats.settings import CheckpointError, Settings, read_json

LIMITS = {  # by key. Merely building a config takes time in proportion to some of these.
    r"(num|n)_(\w+_)?(layers?|blocks)": 4096,
    r"(\w+_)?(num|n)_(\w+_)?experts": 16384,
    r"num_labels": 1 << 17,
    r"\w+_(size|dim|heads|embeddings)|n_(embd|head|inner|positions)|d_(model|ff|kv)": 1 << 31,
}
SPARE_PARAMETERS = 1000  # that a model may have beyond four times the checkpoint's tensors
MOST_BUFFER_BYTES = 16 << 30  # of tables that a model computes from its config alone


def model_config(checkpoint: Checkpoint, trust_remote_code: bool, **keywords: Any) -> tuple[Any, dict[str, Any]]:
    """The config with `keywords` applied, and those that are not its own."""
    settings = checkpoint.config
    _check_limits(settings)
    keywords = {key: value for key, value in keywords.items() if key not in HUB_KEYWORDS}
    if trust_remote_code and "auto_map" in settings:
        config, rest = transformers.AutoConfig.from_pretrained(
            checkpoint.name, trust_remote_code=True, return_unused_kwargs=True, **checkpoint.hub, **keywords
        )
        remove_quantization_config(config)
        return config, {key: value for key, value in rest.items() if key in keywords}
    kind = settings.get("model_type", str)
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "its code comes with it, so pass trust_remote_code=True if you trust that"
        raise settings.refusal("model_type", remedy if "auto_map" in settings else "this transformers does not know it")
    kind = "ministral" if kind == "mistral" and "layer_types" in settings else kind  # as AutoConfig decides
    text, refused = json.dumps(settings.values | {"model_type": kind}), set[str]()

    def decode(values: dict[str, Any]) -> Any:
        if values.keys() == {"__float__"}:  # how transformers writes an infinity
            return float(values["__float__"])
        return {key: value for key, value in values.items() if value is not None or key not in refused}

    while True:
        try:
            values = json.loads(text, object_hook=decode)
            return transformers.CONFIG_MAPPING[kind].from_dict(values, return_unused_kwargs=True, **keywords)  # type: ignore[no-any-return]
        except Exception as error:  # each config class checks its fields in its own way
            # Null often has a meaning of its own, so it counts as absent only in a field that refuses it.
            field = re.search(r"field '(\w+)'", str(error))
            if field is None or field[1] in refused:
                raise CheckpointError(f"{settings.place}{briefly(error)}") from error
            refused.add(field[1])


def remove_quantization_config(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def empty_model(checkpoint: Checkpoint, config: Any, trust_remote_code: bool = False, model_class: Any = None) -> Any:
    """On the meta device. Without `model_class`, it is of the class that the config names, or else a causal model."""
    place = checkpoint.config.place
    kind = trust_remote_code and _remote_class(checkpoint, config, model_class)
    kind = kind or model_class or _named_class(checkpoint, config) or transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"), _parameters_limited(checkpoint):
            if issubclass(kind, transformers.PreTrainedModel):
                wants_text = kind.config_class is type(config.get_text_config())
                model = private_names.model_from_config(kind, config.get_text_config() if wants_text else config)
            else:
                model = kind.from_config(config, trust_remote_code=False)
    except (ImportError, CheckpointError):
        raise
    except Exception as error:
        raise CheckpointError(f"{place}no model can be built from it: {briefly(error)}") from error
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > MOST_BUFFER_BYTES:
        raise CheckpointError(f"{place}it asks for {size >> 30} GiB of tables; the limit is {MOST_BUFFER_BYTES >> 30}")
    return model


def checked_class(model_class: Any) -> Any:
    """A model class or an Auto class, from itself or from its name."""
    kind = getattr(transformers, model_class, None) if isinstance(model_class, str) else model_class
    if model_class is not None and not (
        isinstance(kind, type) and (issubclass(kind, transformers.PreTrainedModel) or "AutoModel" in kind.__name__)
    ):
        raise ValueError(f"model_class must be a model class, such as AutoModelForCausalLM, not {model_class!r}")
    return kind


def _named_class(checkpoint: Checkpoint, config: Any) -> Any:
    kinds = (getattr(transformers, name, None) for name in checkpoint.config.strings("architectures")[:1])
    return next((kind for kind in kinds if getattr(kind, "config_class", None) is type(config)), None)


def _remote_class(checkpoint: Checkpoint, config: Any, model_class: Any) -> Any:
    """From the same revision as the weights, which `from_config` would not know of."""
    mapping = checkpoint.config.section("auto_map")
    references = {auto: mapping.get(auto, str) for auto in mapping.values if auto.startswith("AutoModel")}
    if model_class is None:
        endings = tuple(f".{name}" for name in checkpoint.config.strings("architectures")[:1])
        named = [auto for auto, reference in references.items() if reference.endswith(endings)]
        autos = [] if not named and _named_class(checkpoint, config) else ["AutoModelForCausalLM", "AutoModel"]
        autos = sorted(named, key=len, reverse=True) + autos
    else:
        autos = [model_class.__name__]
    if (auto := next((auto for auto in autos if auto in references), None)) is None:
        return None
    kind = get_class_from_dynamic_module(references[auto], checkpoint.name, **checkpoint.hub)
    kind.register_for_auto_class(auto)
    return add_generation_mixin_to_remote_model(kind)


def generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    path = checkpoint.fetch("generation_config.json")
    settings = checkpoint.config if path is None else read_json(path)
    try:
        if path is not None:
            return transformers.GenerationConfig.from_dict(settings.values)
        generation = transformers.GenerationConfig.from_model_config(config)
        # Older checkpoints keep these settings in config.json.
        generation.update(**{key: settings.values[key] for key in vars(generation) if key in settings})
        return generation
    except Exception as error:
        raise CheckpointError(f"{settings.place}{briefly(error)}") from error


def _check_limits(settings: Settings) -> None:
    for key, value in settings.values.items():
        if isinstance(value, dict):
            _check_limits(settings.section(key))
        if "_implementation" in key and "/" in str(value):
            raise settings.refusal(key, "that would run code from the hub; pass it as a keyword if you trust it")
        for pattern, limit in LIMITS.items():
            if type(value) in (int, float) and value > limit and re.fullmatch(pattern, key[:100]):
                raise settings.refusal(key, f"the limit is {limit}")


@contextmanager
def _parameters_limited(checkpoint: Checkpoint) -> Iterator[None]:
    """Stops building a model that the files cannot fill, whichever key makes it so large."""
    tensors = None if checkpoint.files is None else len(checkpoint.files.entries)
    thread, count = threading.get_ident(), 0

    def register(*_: Any) -> None:
        nonlocal count
        count += threading.get_ident() == thread
        if tensors is not None and threading.get_ident() == thread and count > 4 * tensors + SPARE_PARAMETERS:
            raise CheckpointError(
                f"{checkpoint.config.place}the model has {count} parameters or more, which is over the limit for a "
                f"checkpoint that has only {tensors} tensors"
            )

    with register_module_parameter_registration_hook(register):
        yield


def briefly(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
