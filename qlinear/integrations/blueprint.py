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

from qlinear.formats.settings import CheckpointError, Settings, read_json
from qlinear.integrations.checkpoint import HUB_KEYWORDS, Checkpoint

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
    if trust_remote_code and "auto_map" in settings:
        config, rest = transformers.AutoConfig.from_pretrained(
            checkpoint.name, trust_remote_code=True, return_unused_kwargs=True, **keywords
        )
        remove_quantization_config(config)
        return config, {key: value for key, value in rest.items() if key in keywords}
    kind = settings.get("model_type", str)
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "its code comes with it, so pass trust_remote_code=True if you trust that"
        raise settings.refusal("model_type", remedy if "auto_map" in settings else "this transformers does not know it")
    kind = "ministral" if kind == "mistral" and "layer_types" in settings else kind  # as AutoConfig decides
    keywords = {key: value for key, value in keywords.items() if key not in HUB_KEYWORDS}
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
                raise CheckpointError(f"{settings.place}{_briefly(error)}") from error
            refused.add(field[1])


def remove_quantization_config(config: Any) -> None:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)


def empty_model(checkpoint: Checkpoint, config: Any, trust_remote_code: bool = False) -> Any:
    """On the meta device. Its class is the one that the config names, or else the causal language model."""
    place = checkpoint.config.place
    named: list[Any] = [getattr(transformers, name, None) for name in checkpoint.config.strings("architectures")[:1]]
    try:
        with torch.device("meta"), _parameters_limited(checkpoint):
            if named and getattr(named[0], "config_class", None) is type(config):
                model = named[0]._from_config(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except (ImportError, CheckpointError):
        raise
    except Exception as error:
        raise CheckpointError(f"{place}no model can be built from it: {_briefly(error)}") from error
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > MOST_BUFFER_BYTES:
        raise CheckpointError(f"{place}it asks for {size >> 30} GiB of tables; the limit is {MOST_BUFFER_BYTES >> 30}")
    return model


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
        raise CheckpointError(f"{settings.place}{_briefly(error)}") from error


def load_tokenizer(name: str, config: Any = None, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    keywords = {"config": config, "revision": revision, "trust_remote_code": trust_remote_code}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **keywords)
    except Exception as error:  # each kind of tokenizer fails in its own way
        raise CheckpointError(f"{name} has no tokenizer that loads: {_briefly(error)}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # without its files, transformers may build an empty one
        raise CheckpointError(f"{name} has no tokenizer")
    return tokenizer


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


def _briefly(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
