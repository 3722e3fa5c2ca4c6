"""Calibration text, from a file, a data set or strings, as windows of tokens."""

import codecs
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from qlinear.notices import Notices

Calibration = str | os.PathLike[str] | Iterable[str | dict[str, Any] | list[dict[str, Any]]]

LEAST_TOKENS = 32
CHUNK_CHARACTERS = 1 << 18
TEXT_FIELDS = (
    ("text",),
    ("content",),
    ("page",),
    ("prompt", "completion"),
    ("question", "answer"),
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("prompt",),
)
CHAT_FIELDS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT files name them
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")


def calibration_windows(source: Calibration, tokenizer: Any, count: int, length: int, notices: Notices) -> Tensor:
    """The first `count` consecutive windows, as [count, length], or as many as there are. It reads no further."""
    bos = tokenizer.bos_token_id
    start = [bos] if bos is not None and tokenizer("a").input_ids[:1] == [bos] else []  # if the model expects it
    step, tokens = length - len(start), list[int]()
    for text in _texts(source, tokenizer):
        encoded = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        tokens += encoded[1:] if not tokens and start == encoded[:1] else encoded
        if len(tokens) >= count * step:
            break
    name = str(source) if isinstance(source, str | os.PathLike) else "the given text"
    if len(tokens) < min(LEAST_TOKENS, step):
        raise ValueError(f"{name} has {len(tokens)} tokens, too few to calibrate on; {count * length} were asked for")
    step = min(step, len(tokens))
    windows = [start + tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step)][:count]
    if len(windows) * len(windows[0]) < count * length:
        used = f"{len(windows)} x {len(windows[0])}"
        notices.add(f"too little calibration text: {used} tokens, not {count} x {length}. Add more to", name)
    return torch.tensor(windows)


def _texts(source: Calibration, tokenizer: Any) -> Iterator[str]:
    if not isinstance(source, str | os.PathLike):
        records: Iterable[tuple[str, Any]] = ((f"calibration[{index}]", one) for index, one in enumerate(source))
    elif not (path := Path(source)).is_file():
        records = _data_set(str(source))
    else:
        try:
            with _open(path) as file:
                if path.suffix.lower() in RECORD_SUFFIXES:
                    yield from (_record_text(record, tokenizer, place) for place, record in _records(file, path))
                else:
                    yield from _chunks(file, path)
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None
        return
    yield from (_record_text(record, tokenizer, place) for place, record in records)


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig")


def _chunks(file: TextIO, path: Path) -> Iterator[str]:
    while chunk := file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS):
        if "\0" in chunk:
            raise ValueError(f"{path} is not text. Calibration files are text, JSONL or JSON")
        yield chunk


def _records(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() == ".json":
        try:
            whole = json.load(file)
        except json.JSONDecodeError:  # JSONL often goes by that name too
            file.seek(0)
        else:
            records = whole if isinstance(whole, list) else [whole]
            yield from ((f"{path}, entry {index}", record) for index, record in enumerate(records, 1))
            return
    for number, line in enumerate(file, 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined carry marks in the middle
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: not valid JSON: {error.msg}") from None


def _data_set(specification: str) -> Iterator[tuple[str, Any]]:
    """NAME[:CONFIG[:SPLIT]], on the hub or a local folder."""
    name, config, split = (*specification.split(":", 2), "", "")[:3]
    looks_like_file = Path(name).suffix.lower() in (".txt", ".raw", ".md", *RECORD_SUFFIXES)
    if not Path(name).is_dir() and (looks_like_file or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise FileNotFoundError(f"the calibration file {specification} does not exist")
    import datasets

    try:
        splits = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
    except Exception as error:  # the hub's errors have no common type
        raise OSError(f"{specification} is not a file, and does not load as a data set: {error}") from error
    rows = splits if split else next(splits[key] for key in ("train", "train_sft", *splits) if key in splits)
    return ((f"{specification}, row {index}", row) for index, row in enumerate(rows))


def _record_text(record: Any, tokenizer: Any, place: str) -> str:
    if isinstance(record, dict):
        chat = next((record[key] for key in CHAT_FIELDS if isinstance(record.get(key), list)), None)
        keys = next((keys for keys in TEXT_FIELDS if all(isinstance(record.get(key), str) for key in keys)), None)
        if chat is None and keys is None:
            raise ValueError(f'{place} has neither "text" nor "messages"; its keys are {", ".join(record) or "none"}')
        record = chat if chat is not None else "\n".join(record[key] for key in keys or ())
    if isinstance(record, list):
        messages = [_message(message, place) for message in record]
        if messages and tokenizer.chat_template:
            try:
                return str(tokenizer.apply_chat_template(messages, tokenize=False))
            except Exception as error:  # templates raise what they like
                raise ValueError(f"{place}: the model's chat template refuses these messages: {error}") from error
        record = "\n".join(message["content"] for message in messages)
    if not isinstance(record, str):
        raise ValueError(f"{place} is neither text, an object nor a list of messages")
    return record.rstrip("\n") + "\n\n" if record.strip() else ""


def _message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(role := message.get("role", message.get("from")), str):
        raise ValueError(f'{place}: each message needs a "role" and a "content"')
    content = message.get("content", message.get("value")) or ""
    if isinstance(content, list):  # parts, of which we use the text
        content = "".join(str(part.get("text", "")) if isinstance(part, dict) else str(part) for part in content)
    return message | {"role": ROLES.get(role, role), "content": str(content)}
