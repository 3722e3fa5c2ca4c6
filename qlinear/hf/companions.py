"""The files that a model needs beside its weights. Nothing else of its folder is passed on, since it may be private."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import get_relative_imports

from qlinear.checkpoints.folders import CONFIG, weight_files
from qlinear.checkpoints.read import Checkpoint, safetensors_of
from qlinear.formats.settings import MOST_CONFIG_BYTES, CheckpointError, read_json

VOCABULARIES = (  # what transformers' tokenizers read
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tekken.json", "*.tiktoken", "tiktoken.model", "tokenizer.model"),
    *("tokenizer.model.v[0-9]*", "spiece.model", "sentencepiece*.model", "spm.model", "spm_char.model", "*.spm"),
    *("vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json"),
    *("merges.txt", "bpe.codes", "dict.txt", "prophetnet.tokenizer", "normalizer.json", "emoji.json", "byte_maps.json"),
    *("word_shape.json", "word_pronunciation.json"),
)
TOKENIZER = (*VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
NEEDED = (
    *(f"{place}{name}" for place in ("", "*_tokenizer/") for name in TOKENIZER),  # a processor may have several
    *("audio_tokenizer_config.json", "spk_dict.pt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja", "*processor_config.json"),
    *("generation_config.json", "custom_generate/*.py", "custom_generate/requirements.txt"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)
MODEL_CARD = "README.md"
PAPERS = ("[Rr][Ee][Aa][Dd]*", "*[Ll][Ii][Cc][Ee][Nn]*", "COPYING*", "N[Oo][Tt][Ii][Cc][Ee]*", "USE_POLICY*")
PAPER = re.compile(
    r"readme\.md|((model[-_])?licen[cs]e([-_.](apache|mit|bsd|gpl|model|code|weights|agreement|\d+))*"
    r"|copying|notice|use_policy)(\.(md|txt|rst|pdf))?",
    re.IGNORECASE,
)
MODULE_FILES = ("config.json", "*_config.json", "model.safetensors", "pytorch_model.bin", *VOCABULARIES)
PLAIN_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


def needed_files(folder: Path) -> list[Path]:
    return sorted(_matching(folder, NEEDED))


def has_tokenizer(folder: Path) -> bool:
    return bool(_matching(folder, TOKENIZER))


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    """Unlike a plain glob, with broken links."""
    places = (os.path.split(pattern) for pattern in patterns)
    return {path for place, name in places for path in folder.glob(str(Path(place, "*"))) if path.match(name)}


def copy_companions(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Returns the names of what is left behind."""
    modules = _sentence_modules(checkpoint)
    inner = [f"{path}/**/{name}" for path, _ in modules if PLAIN_PATH.fullmatch(path) for name in MODULE_FILES]
    home = Path(checkpoint.name)
    if not home.is_dir():
        patterns = [*NEEDED, *PAPERS, *(pattern.replace("/**/", "/*") for pattern in inner)]
        home = Path(snapshot_download(checkpoint.name, allow_patterns=patterns, **checkpoint.hub))
    needed = _matching(home, [*NEEDED, *inner])
    configs = [checkpoint.config.values, *map(_settings_in, needed), *({"auto_map": kind} for _, kind in modules)]
    needed |= {home / name for name in _remote_code(checkpoint, configs)}
    papers = {path for path in _matching(home, PAPERS) if PAPER.fullmatch(path.name)}

    for path in sorted(needed):
        _check_needed(path, home)
    for path in needed | {path for path in papers if path.is_file() and _belongs(path, home)}:
        (copy := folder / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
        drop_local_paths(copy)
    rewritten = {home / CONFIG, *weight_files(home), *safetensors_of(checkpoint).paths.values()}
    left = (path for path in sorted(home.iterdir()) if path not in rewritten and not (folder / path.name).exists())
    return [path.name + "/" * path.is_dir() for path in left]


def drop_local_paths(path: Path) -> None:
    """From a config, where they say on whose machine it was made."""

    def without(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: without(one)
            for key, one in value.items()
            if key not in ("_name_or_path", "name_or_path") and not (key.endswith("_file") and str(one)[:1] == "/")
        }

    if (kept := without(values := _settings_in(path))) != values:
        path.write_text(json.dumps(kept, indent=2) + "\n")


def _settings_in(path: Path) -> dict[str, Any]:
    with suppress(CheckpointError, FileNotFoundError):  # what we do not read ourselves is passed on as it is
        if path.name.endswith(CONFIG):
            return read_json(path).values
    return {}


def _sentence_modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The folder and the class of each step of a sentence-transformers model."""
    if (path := checkpoint.fetch("modules.json")) is None:
        return []
    try:
        with path.open("rb") as file:
            return [(str(one["path"]), str(one.get("type"))) for one in json.loads(file.read(MOST_CONFIG_BYTES))]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(f"{path}: expected a JSON list of modules, each with a path") from None


def _remote_code(checkpoint: Checkpoint, configs: list[dict[str, Any]]) -> Iterator[str]:
    """The modules that the configs name, those that these import, and the vocabularies that they declare."""
    references = json.dumps([config.get(key) for config in configs for key in ("auto_map", "custom_pipelines")])
    waiting, seen = [f"{module}.py" for module in re.findall(r'"([\w-]+)\.\w+"', references)], set()
    while waiting:
        if (name := waiting.pop()) in seen or not PLAIN_PATH.fullmatch(name) or not (path := checkpoint.fetch(name)):
            continue
        seen.add(name)
        yield name
        if path.suffix == ".py":
            beside = Path(name).parent
            waiting += [f"{beside / module.replace('.', '/')}.py" for module in get_relative_imports(path)]
            for table in re.findall(r"(?i)vocab_files_names\b[^=\n]*=\s*\{(.*?)\}", path.read_text(), re.DOTALL):
                waiting += re.findall(r""":\s*["'](.+?)["']""", table)


def _belongs(path: Path, home: Path) -> bool:
    """Whether the file is the folder's own, or the hub cache's. Any other link could lead to a private file."""
    if path.resolve().is_relative_to(home.resolve()):
        return True
    # A repository's blob may in turn be a link into the store that all repositories share.
    blobs = [one.with_name("blobs").resolve() for one in home.resolve().parents if one.name == "snapshots"]
    return path.is_symlink() and (path.parent / path.readlink()).parent.resolve() in blobs


def _check_needed(path: Path, home: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path}: the model needs this file, but it is a folder or a broken link")
    target = path.resolve()
    is_same_file = target.name == path.name or re.search("[0-9a-f]{30}", target.name)  # or named by its hash
    if not (_belongs(path, home) or is_same_file or _is_tokenizer(path)):
        raise CheckpointError(
            f"{path}: this link leads to {target}, which may be private. If it is right, copy it here"
        )
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise CheckpointError(f"{path}: this is a Git LFS pointer, not the file; run `git lfs pull`")


def _is_tokenizer(path: Path) -> bool:
    with suppress(Exception):  # which is all that the library raises
        return bool(tokenizers.Tokenizer.from_file(str(path)))
    return False
