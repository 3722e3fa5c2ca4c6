"""Keeps passages from all over a text whose length is not known beforehand."""

from collections.abc import Iterable, Iterator

from qlinear.notices import Notices
from qlinear.textfiles import MAX_BLANK

MAX_EMPTY_RECORDS = 100_000
READ_CHARACTERS, READ_RECORDS = 128_000_000, 200_000  # an endless source must end somewhere


def spread_passages(texts: Iterable[str], count: int, size: int, name: str, notices: Notices) -> list[list[str]]:
    """From `count` to twice as many, evenly spaced, or all. Each is about `size` characters, in pieces."""
    kept, stride, characters, pieces = list[list[str]](), 1, 0, 0
    for index, passage in enumerate(_passages(texts, size, name)):
        if index % stride == 0 and len(kept) == 2 * count:
            kept, stride = kept[::2], 2 * stride
        if index % stride == 0:
            kept.append(passage)
        characters, pieces = characters + sum(map(len, passage)), pieces + len(passage)
        if stride > 1 and (characters > READ_CHARACTERS or pieces > READ_RECORDS):
            message = f"windows come from the first {characters:,} characters only. Shuffle it if it is sorted"
            notices.add(message, name)
            break
    return kept


def _passages(texts: Iterable[str], size: int, name: str) -> Iterator[list[str]]:
    passage, characters = list[str](), 0
    blank_records = blank_characters = 0
    for piece in (piece for text in texts for piece in _pieces(text, size)):
        if not piece.strip():
            blank_records, blank_characters = blank_records + 1, blank_characters + len(piece)
            if blank_records > MAX_EMPTY_RECORDS or blank_characters > MAX_BLANK:
                limit = f"{MAX_EMPTY_RECORDS:,} records or {MAX_BLANK:,} characters"
                raise ValueError(f"{name} is blank for more than the limit of {limit} in a row")
            continue
        blank_records = blank_characters = 0
        passage.append(piece)
        if (characters := characters + len(piece)) >= size:
            yield passage
            passage, characters = [], 0
    if passage:
        yield passage


def _pieces(text: str, size: int) -> Iterator[str]:
    """A cut before a space splits no token."""
    at = 0
    while len(text) - at > 2 * size:
        space = text.find(" ", at + size, at + 2 * size)
        end = space if space > 0 else at + size
        yield text[at:end]
        at = end
    yield text[at:]
