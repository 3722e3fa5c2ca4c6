"""Which fields of a data set's record hold text, and in what order they are read."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from qlinear.textfiles import unique_keys

SYSTEM = ("system", "system_prompt", "system_message")
PROMPTS = ("history", "instruction", "prompt", "question", "problem", "query", "context", "input", "inputs")
PASSAGES = ("passage", "article", "document", "sentence", "code", "choices", "options")
WHOLE = ("text", "content", "page")  # a whole text, or else a label beside the real one
CHATS = ("messages", "conversations", "conversation")
REASONS = ("reasoning", "reasoning_content", "thinking", "rationale", "solution")
ANSWERS = ("completion", "response", "output", "answer", "answers", "target", "targets", "summary")
ALTERNATIVES = ("chosen", "rejected")
TOOLS = ("tools", "functions")
BEFORE = (*SYSTEM, *TOOLS, "title", *PROMPTS, *PASSAGES, *WHOLE, *CHATS)  # unknown fields come between these two
AFTER = (*REASONS, *ANSWERS, *ALTERNATIVES)
ALWAYS_TEXT = frozenset((*SYSTEM, *PROMPTS, *PASSAGES, *AFTER)) - {"code"}
NAMED = frozenset((*ALWAYS_TEXT, *WHOLE, *CHATS, "code"))

METADATA = ("meta", "metadata")
LABEL = re.compile(
    r"(.*_)?(id|uid|uuid|idx|index|url|path|file|hash|date|time|timestamp|at|source|dataset|dump|split|license|lang"
    r"|language|category|type|level|subject|topic|domain|tags|label|score|rating|model|name|author|role|page)"
)
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # scripts that put no spaces between words
WORD = re.compile(rf"[{UNSPACED}]{{1,3}}|[^\W\d_][^\s{UNSPACED}]*")
PROSE_WORDS = 3
LABEL_WORDS = 8  # so many make prose even of a field that is named like a label


def plain_name(key: Any) -> str:
    return re.sub(r"[ -]+", "_", str(key).strip().lower())


def by_plain_name(record: dict[Any, Any]) -> dict[str, Any]:
    """Without the nulls that tables give to keys which only other rows have."""
    return unique_keys([(plain_name(key), value) for key, value in record.items() if value is not None])


def in_order(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in sorted(fields, key=_rank)}


def _rank(key: str) -> int:
    return BEFORE.index(key) if key in BEFORE else len(BEFORE) + (AFTER.index(key) + 1 if key in AFTER else 0)


def has_text_field(keys: Iterable[Any]) -> bool:
    return not NAMED.isdisjoint(map(plain_name, keys))


def is_prose(text: str, words: int = PROSE_WORDS) -> bool:
    return len(list(islice(WORD.finditer(text), words))) == words


def field_text(key: str, value: Any, left_out: Callable[[str], None], always: bool = False) -> str:
    """The text in a field, however it is nested, or "" if it holds only a label."""
    always = always or key in ALWAYS_TEXT or key.endswith(("_solution", "_answer"))
    if key in METADATA:
        return ""
    if isinstance(value, dict):
        inner = sorted(((plain_name(name), one) for name, one in value.items()), key=lambda item: _rank(item[0]))
        return joined(field_text(name, one, left_out, always and name in (*WHOLE, "value")) for name, one in inner)
    if isinstance(value, list | tuple):
        return joined(dict.fromkeys(field_text(key, one, left_out, always) for one in value))  # SQuAD repeats answers
    if always and isinstance(value, bytes):
        raise ValueError(f'"{key}" must be a string, not bytes')
    if always and type(value) in (int, float) and value == value:  # NaN stands for an empty cell
        return str(value)
    if not isinstance(value, str):
        return ""
    is_label = LABEL.fullmatch(key)
    if always or is_prose(value, LABEL_WORDS if is_label else PROSE_WORDS):
        return value
    if not is_label and WORD.search(value):
        left_out(key)
    return ""


def joined(texts: Iterable[str]) -> str:
    return "\n".join(text for text in texts if text and not text.isspace())
