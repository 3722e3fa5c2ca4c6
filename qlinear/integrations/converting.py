"""Rewrites a quantized checkpoint in another format, a layer at a time. Float tensors are copied as they are."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.utils.logging import tqdm

from qlinear.formats.discovery import SIDE_CONFIGS
from qlinear.formats.files import INDEX_SUFFIX
from qlinear.formats.packed import packed_settings
from qlinear.formats.registry import stored_tensors, write_in
from qlinear.formats.shards import check_target, new_folder, write_shards
from qlinear.formats.stored import Writer
from qlinear.integrations.checkpoint import ADAPTER_CONFIG, Checkpoint, safetensors_of
from qlinear.integrations.naming import stored_names
from qlinear.integrations.saving import float_layers, note_other_loaders
from qlinear.integrations.survey import Survey
from qlinear.notices import Notices
from qlinear.scheme import Scheme

WEIGHT_SUFFIXES = (
    *(".safetensors", INDEX_SUFFIX, ".bin", ".pt", ".pth", ".ckpt", ".gguf"),
    *(".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel", ".nemo"),
)
TEMPLATES = "additional_chat_templates"


def convert(
    source: Survey, target: Path, save_format: str, scheme: Scheme | None, device: torch.device, overwrite: bool
) -> int:
    """Returns the size of the new tensors in bytes."""
    checkpoint, model, match = source
    check_target(target, overwrite, Path(checkpoint.name))
    match.raise_first_problem()
    if not match.layers:
        raise ValueError(f"{checkpoint.name} has no quantized layer; run `qlinear quantize` on it first")
    if scheme is not None:
        match.require_weights_of(scheme)

    names = stored_names(model, [*float_layers(model, match.layers), *match.layers], match.found)
    aliases = {stored: name for name, stored in names.items()}
    floats = [stored for stored, name in aliases.items() if name not in match.layers]

    def write(writer: Writer | None) -> int:
        notices = Notices(match.notices)
        with new_folder(target, overwrite) as folder:
            copy_companions(checkpoint, folder, notices)
            size = write_shards(folder, _tensors(source, writer, scheme, device, notices))
            settings = packed_settings() if writer is None else writer.settings(floats, aliases)
            describe_folder(source, folder, settings, writer, notices)
        notices.warn()
        return size

    return write_in(save_format, write)


def describe_folder(
    source: Survey, folder: Path, settings: dict[str, Any], writer: Writer | None, notices: Notices
) -> None:
    """Writes config.json."""
    config = source.checkpoint.config.values | {"quantization_config": settings}
    for part in filter(None, (config, config.get("text_config")) if source.match.untied else ()):
        part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if writer is not None:
        note_other_loaders(source.model, writer)
        notices |= writer.notices


def copy_companions(checkpoint: Checkpoint, folder: Path, notices: Notices) -> None:
    """The tokenizer, the chat templates, the generation config and the like."""
    home = Path(checkpoint.name)
    if not home.is_dir():
        unwanted = [f"*{suffix}" for suffix in WEIGHT_SUFFIXES] + ["onnx/*", "original/*"]
        home = Path(snapshot_download(checkpoint.name, revision=checkpoint.revision, ignore_patterns=unwanted))
    # The hub's cache links to its own blobs. Any other link could carry a private file into a folder that is shared.
    allowed = [home.resolve(), *(one.with_name("blobs") for one in home.resolve().parents if one.name == "snapshots")]
    rewritten = {"config.json", *SIDE_CONFIGS} | {one.path.name for one in safetensors_of(checkpoint).entries.values()}
    for path in sorted((*home.iterdir(), *home.glob(f"{TEMPLATES}/*"))):
        name, is_hidden_folder = str(path.relative_to(home)), path.is_dir() and path.name.startswith(".")
        if name in rewritten or name.endswith(INDEX_SUFFIX) or name == TEMPLATES or is_hidden_folder:
            continue
        if not path.is_file() or name == ADAPTER_CONFIG or name.endswith(WEIGHT_SUFFIXES):
            notices.add("subfolders, adapters and other weights are left behind, so copy any that you need", name)
        elif not any(map(path.resolve().is_relative_to, allowed)):
            notices.add("links that lead out of the folder are not followed, so copy these yourself", name)
        else:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)


def _tensors(
    source: Survey, writer: Writer | None, scheme: Scheme | None, device: torch.device, notices: Notices
) -> Iterator[tuple[str, Tensor]]:
    match = source.match
    for layer in tqdm(match.layers.values(), desc="Converting layers", disable=None):
        yield from stored_tensors(writer, layer.stored.prefix, layer.load(device, notices, scheme)).items()
        if (bias := layer.load_bias(torch.device("cpu"))) is not None:
            yield f"{layer.stored.prefix}.bias", bias
    for name, layer in match.expanded.items():
        yield f"{layer.stored.prefix}.weight", match.expand(source.model, name)
    for stored in match.floats.values():
        yield stored, match.files.read(stored)
