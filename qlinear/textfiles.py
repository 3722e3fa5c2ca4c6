"""Reads users' text and JSON files, as their editors save them."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 with a byte-order mark. `path` may be a pipe."""
    with path.open("rb") as file:
        wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        try:
            with io.TextIOWrapper(file, encoding="utf-16" if wide else "utf-8-sig") as text:
                yield text
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None


def json_lines(lines: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place, for messages, and its value."""
    for number, line in enumerate(lines, 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined carry marks in the middle
            try:
                yield f"{path}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                hint = " (JSONL has one whole record on each line)" * (line in ("[", "{"))
                raise ValueError(f"{path}, line {number}: not valid JSON: {error.msg}{hint}") from None
