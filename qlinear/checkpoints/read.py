"""Opens a checkpoint folder or hub repository: its configs, and its tensors' headers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

from qlinear.checkpoints.discovery import take_quantization
from qlinear.checkpoints.files import INDEX_SUFFIX, WEIGHTS, Fetch, TensorFiles, open_weights
from qlinear.checkpoints.packed import PackedReader
from qlinear.checkpoints.registry import reader_for
from qlinear.formats.base import Reader
from qlinear.formats.settings import CheckpointError, Settings, read_json
from qlinear.formats.tensors import DTYPES, FLOATS

FILE_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
HUB_KEYWORDS = (*FILE_KEYWORDS, "code_revision")
ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Checkpoint:
    name: str
    hub: dict[str, Any]  # the keywords that say where its files come from
    fetch: Fetch
    config: Settings  # without its quantization config
    quantization: Settings | None
    reader: Reader | None  # None for a float checkpoint
    files: TensorFiles | None  # None where the weights are pickled


def open_checkpoint(name: str | os.PathLike[str], variant: str | None = None, **hub: Any) -> Checkpoint:
    fetch = fetcher(name := expanded(name), hub)
    if (path := fetch("config.json")) is None:
        raise CheckpointError(f"{name} has no config.json, so it is not a transformers checkpoint")
    config = read_json(path)
    quantization = take_quantization(config, fetch)
    reader = None if quantization is None else reader_for(quantization)

    names = [config.get("transformers_weights", str, "").removesuffix(INDEX_SUFFIX)]
    config.values.pop("transformers_weights", None)
    names.append(WEIGHTS if variant is None else f"model.{variant}.safetensors")
    if quantization is not None:  # as auto-gptq names its file
        bits, group_size = (quantization.values.get(key) for key in ("bits", "group_size"))
        stems = [quantization.values.get("model_file_base_name"), f"gptq_model-{bits}bit-{group_size}g"]
        names += [f"{stem}.safetensors" for stem in stems if stem]
    files = open_weights(fetch, names)
    entries = {} if files is None else files.entries
    if files is not None and (original := "block.0.mlp.mlp1_weight.blocks") in entries:
        raise files.error(original, "is in OpenAI's original layout. Load the transformers files, one folder above")
    headers = (one for one in entries if one.endswith(".header"))
    if reader is None and any(f"{one.removesuffix('.header')}.codes" in entries for one in headers):
        reader = PackedReader(config)  # a model whose inner part was quantized saves its buffers as they are
    return Checkpoint(name, hub, fetch, config, quantization, reader, files)


def expanded(name: str | os.PathLike[str]) -> str:
    return os.fspath(Path(name).expanduser() if str(name).startswith("~") else name)


def adapted_base(name: str | os.PathLike[str], hub: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """If `name` holds only an adapter: the model that it was trained on, and the keywords to fetch that with."""
    fetch = fetcher(expanded(name), hub)
    if fetch("config.json") is not None or (path := fetch(ADAPTER_CONFIG)) is None:
        return None
    adapter = read_json(path)
    if not (base := adapter.get("base_model_name_or_path", str, "")):
        raise adapter.error("base_model_name_or_path", "is empty. Load the base model, and call its load_adapter")
    return base, hub | {"revision": adapter.get("revision", str, "") or None, "subfolder": ""}


def has_adapter(checkpoint: Checkpoint) -> bool:
    """Whether one lies beside the weights, where plain transformers applies it."""
    return (path := checkpoint.fetch(ADAPTER_CONFIG)) is not None and read_json(path) is not None


def refuse_adapter(checkpoint: Checkpoint) -> None:
    if has_adapter(checkpoint):
        raise ValueError(
            f"{checkpoint.name} also holds an adapter, which is part of the model and would be left out. Merge it "
            f"with PEFT's merge_and_unload(), save the result and quantize that; or move {ADAPTER_CONFIG} and its "
            "weights to another folder, and load them onto the result with model.load_adapter(folder)"
        )


def safetensors_of(checkpoint: Checkpoint) -> TensorFiles:
    if checkpoint.files is None:
        raise CheckpointError(
            f"{checkpoint.name} has neither {WEIGHTS} nor an index of shards. Pickled weights (.bin, .pt) can run "
            "code, so they are not opened. If you trust a float model's, pass use_safetensors=False to from_pretrained"
        )
    return checkpoint.files


def stored_dtype(files: TensorFiles) -> torch.dtype:
    """That of the largest float tensor, for a config that names none."""
    floats = [entry for entry in files.entries.values() if entry.dtype in FLOATS]
    largest = max(floats, key=lambda entry: entry.nbytes).dtype if floats else "F32"
    return DTYPES[largest]


def file_keywords(hub: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in hub.items() if key in FILE_KEYWORDS}


def fetcher(name: str, hub: dict[str, Any]) -> Fetch:
    folder = Path(name, hub.get("subfolder") or "")
    if Path(name).is_dir():
        return lambda file: folder / file if (folder / file).is_file() else None
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or Path(name).exists():
        raise FileNotFoundError(f"{name} is neither a folder nor the name of a hub repository")

    def download(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, **file_keywords(hub)))
        except (OSError, ValueError) as error:
            place = str(Path(hub.get("subfolder") or "", file))
            cached = try_to_load_from_cache(name, place, hub.get("cache_dir"), hub.get("revision"))
            on_record_as_absent = not isinstance(cached, str | None)
            # Offline, the cache cannot tell a file that does not exist from one that was never asked for.
            absent = RemoteEntryNotFoundError if file == "config.json" else EntryNotFoundError
            if isinstance(error, absent) or on_record_as_absent:
                return None
            raise OSError(f"{name} is not a folder, and {file} cannot be had from the hub: {error}") from error

    return download
