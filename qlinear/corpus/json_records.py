"""The records of a JSON file, one at a time, however large the file is."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qlinear.textfiles import BLANKS, JSON, MAX_RECORD, TOO_LONG, within_depth

NOT_BLANK = re.compile(f"[^{BLANKS}]")
LONGEST_TOKEN = len(r"\ud83d\ude00")  # an error this near the end may only mean that the text was cut there


def json_records(chunks: Iterator[str], path: Path) -> Iterator[tuple[str, Any]]:
    """The entries of one array, or values that follow each other, since JSONL often goes by the name .json too."""
    cursor = _Cursor(chunks, path)
    if cursor.peek() == "[" and not cursor.sees_second_value():
        cursor.take("[")
        entry = 0
        while cursor.peek() != "]":
            if entry:
                cursor.take(",")
            entry += 1
            yield f"{path}, entry {entry}", cursor.value()
        cursor.take("]")
        if cursor.peek():
            raise cursor.error("not valid JSON: Extra data")
    while cursor.peek():
        yield cursor.place(), cursor.value()


class _Cursor:
    """Feeds `json`, which wants a whole value in memory, no more than one value needs."""

    def __init__(self, chunks: Iterator[str], path: Path) -> None:
        self.chunks, self.path = chunks, path
        self.text, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while not (found := NOT_BLANK.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.error(f"not valid JSON: Expecting {mark!r} delimiter")
        self.at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                return within_depth(self._decode)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos <= LONGEST_TOKEN
                problem, line = error.msg, self.text.count("\n", self.at, error.pos)
            except ValueError as error:
                raise self.error(str(error)) from None
            if cut and len(self.text) - self.at > MAX_RECORD:
                raise self.error(TOO_LONG)
            if not cut or not self._read_more():
                self.line += line
                raise self.error(f"not valid JSON: {problem}")

    def sees_second_value(self) -> bool:
        try:
            return bool(NOT_BLANK.search(self.text, JSON.raw_decode(self.text, self.at)[1]))
        except (ValueError, RecursionError):
            return False

    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.place()}: {problem}")

    def _decode(self) -> Any:
        value, end = JSON.raw_decode(self.text, self.at)
        if end - self.at > MAX_RECORD:
            raise ValueError(TOO_LONG)
        self._move(end)
        return value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _read_more(self) -> bool:
        """Doubles the text that is left, so that parsing it again and again takes linear time."""
        parts = [self.text[self.at :]]
        missing = min(len(parts[0]), MAX_RECORD - len(parts[0]))
        for chunk in self.chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) < 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1
