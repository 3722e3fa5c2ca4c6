"""The records of a calibration file or a data set, read no further than they are asked for."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from qlinear.corpus.fields import has_text_field
from qlinear.corpus.json_records import json_records
from qlinear.corpus.tables import blank_for_null, csv_rows, parquet_rows
from qlinear.notices import Notices
from qlinear.textfiles import json_lines, open_bytes, open_text

CHUNK_CHARACTERS = 1 << 18
FILE_SUFFIXES = (".txt", ".raw", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz")
JSON_START = re.compile(r'[\s\[]*\{\s*"\w+"\s*:')


class Chunk(NamedTuple):
    """A stretch of a plain text file, which the next one continues."""

    text: str


def read_records(name: str, notices: Notices) -> Iterator[tuple[str, Any]]:
    """Each record's place, for messages, and its value."""
    if not name:  # as from an unset shell variable; as a path, it would be the current folder
        raise ValueError("the calibration file's name is empty")
    if not (path := Path(name).expanduser()).exists() or path.is_dir():
        yield from _data_set(str(path) if name.startswith("~") else name)
    elif (kind := Path(path.name.lower().removesuffix(".gz")).suffix) == ".parquet":
        yield from parquet_rows(path)
    else:
        with open_text(path) as file:
            if kind in (".jsonl", ".ndjson"):
                yield from json_lines(file, path)
            elif kind == ".json":
                yield from json_records(_chunks(file), path)
            elif kind in (".csv", ".tsv"):
                yield from csv_rows(file, path, notices)
            else:
                yield from _text_or_records(_chunks(file), path, notices)


def _chunks(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.read(CHUNK_CHARACTERS) + file.readline(CHUNK_CHARACTERS), "")


def _text_or_records(chunks: Iterator[str], path: Path, notices: Notices) -> Iterator[tuple[str, Any]]:
    """A pipe has no suffix to say that it carries records."""
    first = next(chunks, "")
    if JSON_START.match(first):
        if _starts_with_record(first, path):
            return json_records(chain([first], chunks), path)
        notices.add("read as plain text, markup and all; records need a .jsonl or .json file", str(path))
    return ((str(path), Chunk(chunk)) for chunk in chain([first], chunks))


def _starts_with_record(text: str, path: Path) -> bool:
    try:
        _, record = next(json_records(iter([text]), path))
    except ValueError:
        return False
    return isinstance(record, list) or has_text_field(record)


def _data_set(specification: str) -> Iterator[tuple[str, Any]]:
    """NAME[:CONFIG[:SPLIT]], on the hub or a local folder."""
    name, config, split = (*specification.split(":", 2), "", "")[:3]
    looks_like_file = Path(name).suffix.lower() in FILE_SUFFIXES
    if not Path(name).is_dir() and (looks_like_file or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise FileNotFoundError(f"the calibration file {specification} does not exist")
    import datasets

    try:
        splits = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
        rows = splits if split else next(splits[key] for key in ("train", "train_sft", *splits) if key in splits)
        for index, row in enumerate(rows):
            yield f"{specification}, row {index}", blank_for_null(row)
    except Exception as error:  # the hub's errors have no common type
        for file in Path(name).rglob("*"):
            if file.suffix.lower() in FILE_SUFFIXES and file.is_file():
                with open_bytes(file):  # which names the cause, if that is a Git LFS pointer
                    pass
        raise OSError(f"{specification} is not a file, and does not load as a data set: {error}") from error
