"""Opens a checkpoint folder or hub repository: its config, its tensors' headers, and an empty model of its class."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from qlinear.formats.files import FLOATS, INDEX_SUFFIX, WEIGHTS, Fetch, TensorFiles, open_weights
from qlinear.formats.packed import VERSION_KEY, PackedReader
from qlinear.formats.registry import reader_for
from qlinear.formats.settings import CheckpointError, Settings, read_json
from qlinear.formats.stored import Reader

HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
SIDE_CONFIGS = ("quantize_config.json", "quant_config.json", "quantization_config.json")
# Building a config or an empty model takes time in proportion to these counts.
LIMITS = {
    r"(num|n)_(\w+_)?(layers?|blocks)|(\w+_)?(de|en)coder_layers|depth": 4096,
    r"(\w+_)?(num|n)_(\w+_)?experts": 16384,
    r"num_labels": 1 << 17,
    r"\w+_(size|dim|heads|embeddings)|n_(embd|head|inner|positions)|d_(model|ff|kv)": 1 << 31,
}
MOST_BUFFER_BYTES = 16 << 30  # of tables that a model computes from its config alone


@dataclass
class Checkpoint:
    name: str
    fetch: Fetch
    config: Settings  # without its quantization config
    reader: Reader | None  # None for a float checkpoint
    files: TensorFiles | None  # None where the weights are pickled


def open_checkpoint(name: str | os.PathLike[str], variant: str | None = None, **hub: Any) -> Checkpoint:
    name = os.fspath(Path(name).expanduser() if str(name).startswith("~") else name)
    fetch = _fetcher(name, hub)
    if (path := fetch("config.json")) is None:
        raise CheckpointError(f"{name} has no config.json, so it is not a transformers checkpoint")
    config = read_json(path)
    quantization = _take_quantization(config, fetch)
    reader = None if quantization is None else reader_for(quantization)

    names = [config.get("transformers_weights", str, "").removesuffix(INDEX_SUFFIX)]
    config.values.pop("transformers_weights", None)
    names.append(WEIGHTS if variant is None else f"model.{variant}.safetensors")
    if quantization is not None:  # as auto-gptq names its file
        bits, group_size = (quantization.values.get(key) for key in ("bits", "group_size"))
        stems = [quantization.values.get("model_file_base_name"), f"gptq_model-{bits}bit-{group_size}g"]
        names += [f"{stem}.safetensors" for stem in stems if stem]
    files = open_weights(fetch, names)
    _check_limits(config, None if files is None else len(files.entries))
    if reader is None and files is not None and any(_is_packed_header(name, files) for name in files.entries):
        reader = PackedReader(config)  # a model whose inner part was quantized saves its buffers as they are
    return Checkpoint(name, fetch, config, reader, files)


def safetensors_of(checkpoint: Checkpoint) -> TensorFiles:
    if checkpoint.files is None:
        raise CheckpointError(
            f"{checkpoint.name} has neither {WEIGHTS} nor an index of shards. Pickled weights (.bin, .pt) can run "
            "code, so they are not opened. If you trust a float model's, pass use_safetensors=False to from_pretrained"
        )
    return checkpoint.files


def model_config(checkpoint: Checkpoint, trust_remote_code: bool, **keywords: Any) -> tuple[Any, dict[str, Any]]:
    """The config with `keywords` applied, and those that are not its own."""
    settings = checkpoint.config
    if trust_remote_code and "auto_map" in settings:
        config, rest = transformers.AutoConfig.from_pretrained(
            checkpoint.name, trust_remote_code=True, return_unused_kwargs=True, **keywords
        )
        for part in (config, config.get_text_config()):
            vars(part).pop("quantization_config", None)
        return config, {key: value for key, value in rest.items() if key in keywords}
    kind = settings.get("model_type", str)
    if kind not in transformers.CONFIG_MAPPING:
        remedy = "its code comes with it, so pass trust_remote_code=True if you trust that"
        raise settings.refusal("model_type", remedy if "auto_map" in settings else "this transformers does not know it")
    kind = "ministral" if kind == "mistral" and "layer_types" in settings else kind  # as AutoConfig decides
    keywords = {key: value for key, value in keywords.items() if key not in HUB_KEYWORDS}
    try:
        values = json.loads(json.dumps(settings.values), object_hook=_special_float) | {"model_type": kind}
        return transformers.CONFIG_MAPPING[kind].from_dict(values, return_unused_kwargs=True, **keywords)  # type: ignore[no-any-return]
    except Exception as error:  # each config class checks its fields in its own way
        raise CheckpointError(f"{settings.place}{_first_lines(error)}") from error


def empty_model(checkpoint: Checkpoint, config: Any, trust_remote_code: bool = False) -> Any:
    """On the meta device. Its class is the one that the config names, or else the causal language model."""
    named: list[Any] = [getattr(transformers, name, None) for name in checkpoint.config.strings("architectures")[:1]]
    try:
        with torch.device("meta"):
            if named and getattr(named[0], "config_class", None) is type(config):
                model = named[0]._from_config(config)
            else:
                model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except ImportError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{checkpoint.config.place}no model can be built from it: {_first_lines(error)}"
        ) from error
    if (size := sum(buffer.nbytes for buffer in model.buffers())) > MOST_BUFFER_BYTES:
        raise CheckpointError(
            f"{checkpoint.config.place}it asks for {size >> 30} GiB of tables; the limit is {MOST_BUFFER_BYTES >> 30}"
        )
    return model


def stored_dtype(files: TensorFiles) -> torch.dtype:
    """That of the largest float tensor, for a config that names none."""
    floats = [entry for entry in files.entries.values() if entry.dtype in FLOATS]
    largest = max(floats, key=lambda entry: entry.nbytes).dtype if floats else "F32"
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get(largest, torch.float32)


def _fetcher(name: str, hub: dict[str, Any]) -> Fetch:
    folder = Path(name, hub.get("subfolder") or "")
    if Path(name).is_dir():
        return lambda file: folder / file if (folder / file).is_file() else None
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a folder nor the name of a hub repository")

    def download(file: str) -> Path | None:
        try:
            path = cached_file(name, file, **hub, **lenient if file != "config.json" else {})
        except OSError as error:
            raise OSError(f"{name} is not a folder, and {file} cannot be had from the hub: {error}") from error
        return None if path is None else Path(path)

    # Offline, the cache cannot tell a file that does not exist from one that was never asked for.
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return download


def _take_quantization(config: Settings, fetch: Fetch) -> Settings | None:
    """Removes the quantization config, from wherever it stands, so that transformers does not act on it."""
    parents = [config, *(config.section(key) for key in config.values if key == "text_config")]
    found = [parent.section(key) for key in QUANTIZATION_KEYS for parent in parents]
    for parent in parents:
        for key in QUANTIZATION_KEYS:
            parent.values.pop(key, None)
    if settings := next((settings for settings in found if settings.values), None):
        # Saved from memory by other means than save_pretrained, and so described by its tensors alone.
        return None if settings.values.get("quant_method") == "qlinear" and VERSION_KEY not in settings else settings
    return next((read_json(path) for path in map(fetch, SIDE_CONFIGS) if path), None)


def _check_limits(settings: Settings, tensors: int | None) -> None:
    for key, value in settings.values.items():
        if isinstance(value, dict):
            _check_limits(settings.section(key), tensors)
        if "_implementation" in key and "/" in str(value):
            raise settings.refusal(key, "that would run code from the hub; pass it as a keyword if you trust it")
        if type(value) not in (int, float) or len(key) > 100:
            continue
        for index, (pattern, limit) in enumerate(LIMITS.items()):
            if re.fullmatch(pattern, key) and value > limit:
                raise settings.refusal(key, f"the limit is {limit}")
            if re.fullmatch(pattern, key) and index == 0 and tensors is not None and value > max(tensors, 256):
                raise settings.refusal(key, f"the checkpoint has only {tensors} tensors")


def _is_packed_header(name: str, files: TensorFiles) -> bool:
    return name.endswith(".header") and name.removesuffix("header") + "codes" in files.entries


def _special_float(values: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(values["__float__"]) if values.keys() == {"__float__"} else values


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
