"""Calibration text, from a file, a data set or strings, as windows of tokens."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from qlinear.notices import Notices
from qlinear.textfiles import json_lines, open_text

Calibration = str | os.PathLike[str] | Iterable[str | dict[str, Any] | list[dict[str, Any]]]

LEAST_TOKENS = 32
CHUNK_CHARACTERS = 1 << 18
TEXT_FIELDS = ("text", "content", "page")  # each holds a whole text
PROMPT_FIELDS = ("instruction", "prompt", "question")
EXCHANGE_FIELDS = (*PROMPT_FIELDS, "context", "input", "completion", "response", "output", "answer")  # in this order
CHAT_FIELDS = ("messages", "conversations", "conversation")
ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT files name them
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_START = re.compile(r'[\s\[]*\{\s*"\w+"\s*:')


def calibration_windows(source: Calibration, tokenizer: Any, count: int, length: int, notices: Notices) -> Tensor:
    """The first `count` consecutive windows, as [count, length], or as many as there are. It reads no further."""
    bos = tokenizer.bos_token_id
    start = [bos] if bos is not None and tokenizer("a").input_ids[:1] == [bos] else []  # if the model expects it
    step, tokens = length - len(start), list[int]()
    name = str(source) if isinstance(source, str | os.PathLike) else "the given text"
    for text in _texts(source, tokenizer, name, notices):
        encoded = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        tokens += encoded[1:] if not tokens and start == encoded[:1] else encoded
        if len(tokens) >= count * step:
            break
    if len(tokens) < min(LEAST_TOKENS, step):
        raise ValueError(f"{name} has {len(tokens)} tokens, too few to calibrate on; {count * length} were asked for")
    step = min(step, len(tokens))
    windows = [start + tokens[at : at + step] for at in range(0, len(tokens) - step + 1, step)][:count]
    if len(windows) * len(windows[0]) < count * length:
        used = f"{len(windows)} x {len(windows[0])}"
        notices.add(f"too little calibration text: {used} tokens, not {count} x {length}. Add more to", name)
    return torch.tensor(windows)


def _texts(source: Calibration, tokenizer: Any, name: str, notices: Notices) -> Iterator[str]:
    def left_out(field: str) -> None:
        notices[f'"{field}" is left out where it is not a string; make it one to calibrate on it'] = [name]

    def texts_of(records: Iterable[tuple[str, Any]]) -> Iterator[str]:
        for place, record in records:
            content = _content(record, place, left_out)
            if isinstance(content, list) and not tokenizer.chat_template:
                notices["the model has no chat template, so the messages are joined as plain text"] = [name]
            yield _as_text(content, tokenizer, place)

    if not isinstance(source, str | os.PathLike):
        yield from texts_of((f"calibration[{index}]", one) for index, one in enumerate(source))
    elif not name:  # as from an unset shell variable; as a path, it would be the current folder
        raise ValueError("the calibration file's name is empty")
    elif not (path := Path(source).expanduser()).exists() or path.is_dir():
        yield from texts_of(_data_set(str(path) if name.startswith("~") else name))
    else:
        with open_text(path) as file:
            is_records = path.suffix.lower() in RECORD_SUFFIXES
            yield from texts_of(_records(file, path)) if is_records else _chunks(file, path, notices)


def _chunks(file: TextIO, path: Path, notices: Notices) -> Iterator[str]:
    for index, chunk in enumerate(iter(lambda: file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS), "")):
        if "\0" in chunk:
            raise ValueError(f"{path} is not text. Calibration files are text, JSONL or JSON")
        if index == 0 and (JSON_START.match(chunk) or path.suffix.lower() in (".csv", ".tsv")):
            notices.add("read as plain text, markup and all; records need a .jsonl or .json file", str(path))
        yield chunk


def _records(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() != ".json":
        return json_lines(file, path)
    text = file.read()
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and text.strip():
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        return json_lines(text.split("\n"), path)  # JSONL often goes by that name too
    records = whole if isinstance(whole, list) else [whole]
    return ((f"{path}, entry {index}", record) for index, record in enumerate(records, 1))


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


def _content(record: Any, place: str, left_out: Callable[[str], None]) -> str | list[dict[str, Any]]:
    """A record's text, or its messages."""
    if isinstance(record, dict):
        chat = next((record[key] for key in CHAT_FIELDS if isinstance(record.get(key), list)), None)
        record = _record_text(record, place, left_out) if chat is None else chat
    if isinstance(record, list):
        return [_message(message, place) for message in record]
    if not isinstance(record, str):
        raise ValueError(f"{place} is neither text, an object nor a list of messages")
    return record


def _record_text(record: dict[str, Any], place: str, left_out: Callable[[str], None]) -> str:
    texts = {key: value for key, value in record.items() if isinstance(value, str)}
    if whole := next((key for key in TEXT_FIELDS if key in texts), None):
        return texts[whole]
    if any(key in texts for key in PROMPT_FIELDS):
        for key in EXCHANGE_FIELDS:
            if key not in texts and record.get(key) is not None:
                left_out(key)
        return "\n".join(texts[key] for key in EXCHANGE_FIELDS if key in texts)
    for key, value in record.items():
        if key in CHAT_FIELDS or (key in TEXT_FIELDS + PROMPT_FIELDS and key not in texts):
            wanted = "a list of messages" if key in CHAT_FIELDS else "a string"
            raise ValueError(f'{place}: "{key}" must be {wanted}, not {value!r:.40}')
    raise ValueError(f'{place} has neither "text" nor "messages"; its keys are {", ".join(record) or "none"}')


def _as_text(content: str | list[dict[str, Any]], tokenizer: Any, place: str) -> str:
    if isinstance(content, list) and content and tokenizer.chat_template:
        try:
            text = str(tokenizer.apply_chat_template(content, tokenize=False))
        except Exception as error:  # templates raise what they like
            raise ValueError(f"{place}: the model's chat template refuses these messages: {error}") from error
    else:
        text = content if isinstance(content, str) else "\n".join(message["content"] for message in content)
        text = text.rstrip("\n") + "\n\n" if text.strip() else ""
    if half := re.search("[\ud800-\udfff]", text):  # JSON can spell one, and tokenizers crash on it
        raise ValueError(f"{place} has {half[0]!r}, which is half of a character; remove it")
    return text


def _message(message: Any, place: str) -> dict[str, Any]:
    if (
        not isinstance(message, dict)
        or not isinstance(role := message.get("role", message.get("from")), str)
        or not message.keys() & {"content", "value", "tool_calls", "function_call"}
    ):
        raise ValueError(f'{place}: each message needs a "role" and a "content"')
    content = message.get("content", message.get("value"))
    if isinstance(content, list):  # parts, of which we use the text
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    role = role.strip().lower()  # many templates drop a message whose role they do not know
    return message | {"role": ROLES.get(role, role), "content": "" if content is None else str(content)}
