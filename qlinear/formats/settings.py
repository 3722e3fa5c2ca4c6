"""Reads configs that nobody vouches for: JSON of bounded size, typed look-ups, and patterns on a time budget."""

import json
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import regex

from qlinear.textfiles import is_deeper

MOST_CONFIG_BYTES = 16 << 20
MOST_DEPTH = 32
MOST_FEATURES = 1 << 24  # in a group or a block
MOST_PATTERNS, MOST_PATTERN_LENGTH, MOST_REPEATS = 4096, 1000, 1000
PATTERN_SECONDS = 2.0  # for all of them together, beyond what an ordinary one takes:
MATCH_ALLOWANCE, COMPILE_ALLOWANCE = 5e-5, 1e-3

T = TypeVar("T")
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds something that qlinear cannot run. The message names the file."""


def read_json(path: Path, most_bytes: int = MOST_CONFIG_BYTES) -> "Settings":
    if path.stat().st_size > most_bytes:
        raise CheckpointError(f"{path}: the file is larger than the limit of {most_bytes >> 20} MiB")
    too_deep = CheckpointError(f"{path}: the nesting is deeper than the limit of {MOST_DEPTH}")
    try:
        values = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path}: expected a JSON object")
    if is_deeper(values, MOST_DEPTH):
        raise too_deep
    return Settings(values, f"{path}: ")


class Settings:
    """One JSON object. A null counts as an absent key, and a wrong value is an error that says where it stands.

    It records the keys that are read, so that none is ignored by accident.
    """

    def __init__(self, values: dict[str, Any], place: str) -> None:
        self.values, self.place = values, place
        self.read: set[str] = set()
        self._sections: dict[str, Settings] = {}
        self._places: dict[str, str] = {}  # of keys that come from another object

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    @property
    def keys(self) -> set[str]:
        return {key for key in self.values if key in self}

    def place_of(self, key: str) -> str:
        return self._places.get(key, self.place)

    def updated(self, other: "Settings", keys: Collection[str]) -> "Settings":
        """A copy with these keys taken from `other`."""
        taken = {key: value for key, value in other.values.items() if key in keys}
        merged = Settings(self.values | taken, self.place)
        merged._places = self._places | {key: other.place_of(key) for key in taken}
        return merged

    def accept(self, *names: str) -> None:
        """Declares keys that change nothing, whatever they hold. Spaces separate them."""
        self.read.update(" ".join(names).split())

    def unread(self) -> Iterator[tuple["Settings", list[str]]]:
        """The keys that are neither read nor null, false or empty, in this object and the sections opened from it."""
        empty: tuple[Any, ...] = (None, "", [], {})
        left = [key for key, one in self.values.items() if not (key in self.read or one is False or one in empty)]
        if left:
            yield self, left
        for section in self._sections.values():
            yield from section.unread()

    def error(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.place_of(key)}{key[:200]} {cause}")

    def refusal(self, key: str, cause: str) -> CheckpointError:
        return self.error(key, f"is {json.dumps(self.values.get(key))[:200]}: {cause}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key is required."""
        self.read.add(key)
        if key not in self:
            if default is None:
                raise self.error(key, "is missing")
            return default
        value = self.values[key]
        if (kind is bool and value in (0, 1)) or (kind is int and type(value) is float and value.is_integer()):
            value = kind(value)  # type: ignore[call-arg]
        if type(value) is not kind:
            raise self.refusal(key, f"expected {_KINDS[kind]}")
        return value

    def choice(self, key: str, allowed: Collection[T], default: T | None = None, why: str = "") -> T:
        value: Any = self.get(key, type(next(iter(allowed))), default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refusal(key, f"{why}qlinear reads {', '.join(json.dumps(one) for one in allowed)}")
        return value  # type: ignore[no-any-return]

    def group_size(self, key: str, default: int | None = None) -> int:
        size = self.get(key, int, default)
        if size != -1 and not 0 < size <= MOST_FEATURES:
            raise self.refusal(key, f"expected -1, or a size from 1 to the limit of {MOST_FEATURES}")
        return size

    def block(self, key: str) -> tuple[int, int]:
        self.read.add(key)
        value = self.values.get(key)
        if isinstance(value, str) and (match := regex.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", value)):
            value = [int(side) for side in match.groups()]
        if not isinstance(value, list) or [type(side) is int and 0 < side <= MOST_FEATURES for side in value] != [1, 1]:
            raise self.refusal(key, f"expected [rows, columns], each from 1 to the limit of {MOST_FEATURES}")
        return value[0], value[1]

    def strings(self, key: str) -> list[str]:
        self.read.add(key)
        found = [self.values[key]] if isinstance(self.values.get(key), str) else self.get(key, list, [])
        if not all(isinstance(entry, str) for entry in found):
            raise self.refusal(key, "expected a list of strings")
        return found

    def section(self, key: str) -> "Settings":
        """Empty if the key is absent."""
        return self.nested(key, self.get(key, dict, {}))

    def nested(self, key: str, values: dict[str, Any]) -> "Settings":
        """An object that stands under this one, or stands for something that does."""
        self.read.add(key)
        if key not in self._sections or self._sections[key].values is not values:
            self._sections[key] = Settings(values, f"{self.place_of(key)}{key[:200]}.")
        return self._sections[key]

    def sections(self, key: str) -> Iterator[tuple[str, "Settings"]]:
        """The objects within an object, in the file's order."""
        parent = self.section(key)
        return ((name, parent.section(name)) for name in parent.values)


class Patterns:
    """Regular expressions from one key of a config."""

    def __init__(self, texts: Collection[str], settings: Settings, key: str) -> None:
        self._settings, self._key, self._seconds_left = settings, key, PATTERN_SECONDS
        self._overrun: CheckpointError | None = None
        if len(texts) > MOST_PATTERNS:
            raise settings.error(key, f"has {len(texts)} patterns; the limit is {MOST_PATTERNS}")
        self._compiled = {text: self._compile(text) for text in texts}

    def matching(self, name: str, anywhere: bool = False) -> list[str]:
        """The patterns that match at the start of `name`, or anywhere in it."""
        found = []
        for text, pattern in self._compiled.items():
            with self._timed(text, MATCH_ALLOWANCE):
                if (pattern.search if anywhere else pattern.match)(name, timeout=PATTERN_SECONDS):
                    found.append(text)
        return found

    def _compile(self, text: str) -> "regex.Pattern[str]":
        if len(text) > MOST_PATTERN_LENGTH:
            raise self._refusal(text, f"is longer than the limit of {MOST_PATTERN_LENGTH} characters")
        # Compiling has no timeout, and unrolls repeats. Verbose mode lets spaces and comments in among them.
        bare = regex.sub(r"\s", "", text)
        counts = [int(count) + 1 for count in regex.findall(r"\{([0-9]+)", bare)] + [2] * bare.count(")+")
        if "#" in text or math.prod(counts) > MOST_REPEATS:
            raise self._refusal(text, f"has a comment, or repeats more than the limit of {MOST_REPEATS} times")
        try:
            with self._timed(text, COMPILE_ALLOWANCE):
                return regex.compile(text)
        except (regex.error, RecursionError, OverflowError, KeyError) as error:
            raise self._refusal(text, f"is not a valid regular expression: {error}") from None

    @contextmanager
    def _timed(self, text: str, allowance: float) -> Iterator[None]:
        if self._overrun is not None:  # callers go on to the next layer, to collect all problems
            raise self._overrun
        started = time.thread_time()
        try:
            yield
            self._seconds_left -= max(0, time.thread_time() - started - allowance)
        except (TimeoutError, MemoryError):
            self._seconds_left = 0
        if self._seconds_left <= 0:
            self._overrun = self._refusal(text, f"takes the patterns' time over the limit of {PATTERN_SECONDS:g} s")
            raise self._overrun

    def _refusal(self, text: str, cause: str) -> CheckpointError:
        return self._settings.error(self._key, f"has the pattern {text[:100]!r}, which {cause}")
