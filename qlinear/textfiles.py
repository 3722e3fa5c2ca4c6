"""Reads users' text, JSON and TOML files, as their editors save them, within limits on size and nesting."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import webencodings

from qlinear.scheme import tomllib

MAX_RECORD = 64_000_000  # characters, as are the next two
MAX_BLANK = 4_000_000
MAX_CONFIG = 4_000_000
MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
TOO_LONG = f"longer than the limit of {MAX_RECORD:,} characters for one record"
BLANKS = " \t\r\n\ufeff"  # files that were joined carry byte-order marks in the middle
LFS_POINTER = "version https://git-lfs.github.com/spec/"
DEEP_TOML_KEY = re.compile(
    rf"""(?:^|[\[{{,])[ \t]*(?:(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", re.MULTILINE
)


def refuse_pointer(start: str, name: str | Path) -> None:
    if start.startswith(LFS_POINTER):
        raise ValueError(f"{name} is a Git LFS pointer, not the data; fetch that with `git lfs pull`")


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    with path.open("rb") as file:
        refuse_pointer(file.peek().decode("latin-1"), path)
        yield file


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte-order mark; gzipped, if the name ends in .gz. `path` may be a pipe."""
    with open_bytes(path) as file:
        stream = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
        try:
            texts, _ = webencodings.iter_decode(iter(lambda: stream.read1(1 << 16), b""), "utf-8", errors="strict")
            with io.TextIOWrapper(io.BufferedReader(_Utf8File(_checked(texts, path))), encoding="utf-8") as text:
                yield text
        except UnicodeDecodeError as error:
            found = f"{error.reason} at {error.object[max(error.start - 20, 0) : error.end]!r}"
            raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {found}. Save it as UTF-8") from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from None


class _Utf8File(io.RawIOBase):
    """Pieces of text as a file, so that `io` finds the lines."""

    def __init__(self, texts: Iterator[str]) -> None:
        self.texts, self.piece = texts, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self.piece.readinto(buffer):
            return size
        self.piece = io.BytesIO(next(self.texts, "").encode())
        return self.piece.readinto(buffer)


def _checked(texts: Iterable[str], path: Path) -> Iterator[str]:
    blanks = 0
    for text in texts:
        if "\0" in text:
            raise ValueError(f"{path} is not text, since it has NUL bytes. Unpack it, or save it as UTF-8")
        if (blanks := 0 if text.strip(BLANKS) else blanks + len(text)) > MAX_BLANK:
            raise ValueError(f"{path} is blank for more than the limit of {MAX_BLANK:,} characters in a row")
        yield text


def read_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        if len(text := file.read(limit + 1)) > limit:
            raise ValueError(f"{path} is longer than the limit of {limit:,} characters")
    return text


def read_config(path: Path) -> Any:
    """TOML, or JSON if the name ends in .json."""
    text = read_text(path, MAX_CONFIG)
    try:
        return parse_json(text) if path.suffix.lower() == ".json" else _parse_toml(text)
    except ValueError as error:
        form = " (a config file is TOML, or JSON if its name ends in .json)" * ("Decode" in type(error).__name__)
        raise ValueError(f"{path}: {error}{form}") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise ValueError(f"{path}, line {number}: {TOO_LONG}")
        yield line


def json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, for messages, and its value."""
    for number, line in enumerate(lines(file, path), 1):
        if line := line.strip().lstrip(BLANKS):
            try:
                yield f"{path}, line {number}", parse_json(line)
            except json.JSONDecodeError as error:
                hint = " (JSONL has one whole record on each line)" * (line in ("[", "{"))
                raise ValueError(f"{path}, line {number}: not valid JSON: {error.msg}{hint}") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`dict` would keep only the last of a repeated key."""
    if len(values := dict(pairs)) < len(pairs):
        key, count = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is given {count} times")
    return values


JSON = json.JSONDecoder(object_pairs_hook=unique_keys)


def parse_json(text: str) -> Any:
    return within_depth(lambda: JSON.decode(text))


def _parse_toml(text: str) -> Any:
    if DEEP_TOML_KEY.search(text):  # tomllib's time and memory grow with the square of a key's parts
        raise ValueError(TOO_DEEP)
    return within_depth(lambda: tomllib.loads(text))


def within_depth(parse: Callable[[], Any]) -> Any:
    """The parsed value, if it is shallow enough to walk by recursion."""
    with suppress(RecursionError):
        if not is_deeper(value := parse(), MAX_DEPTH):
            return value
    raise ValueError(TOO_DEEP)


def is_deeper(value: Any, limit: int) -> bool:
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        inside = (inner for outer in level for inner in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [inner for inner in inside if isinstance(inner, dict | list)]):
            return False
    return True
