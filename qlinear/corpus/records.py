"""A data set's record as the texts and chats that it holds."""

from collections.abc import Callable
from typing import Any

from qlinear.corpus import fields as names
from qlinear.corpus.chats import Chat, Message, as_messages, as_tools, holds_messages, spelt
from qlinear.corpus.fields import by_plain_name, field_text, has_text_field, in_order, is_prose, joined

MAX_FIELDS = 1000  # each is compared with the others


class UnknownShape(ValueError):
    """Its message continues a sentence that starts with the record's place."""


def record_parts(record: Any, left_out: Callable[[str], None]) -> list[str | Chat]:
    """`left_out` hears of each field that is taken for a label only because it is short."""
    if isinstance(record, str):
        return [record]
    if isinstance(record, list):
        return [Chat(as_messages(record, "the record"), [])]
    if not isinstance(record, dict):
        raise UnknownShape("is neither text, an object nor a list of messages")
    if len(record) > MAX_FIELDS:
        raise UnknownShape(f"has more fields than the limit of {MAX_FIELDS}")
    fields = in_order(by_plain_name(record))
    chats = {key: as_messages(value, f'"{key}"') for key, value in fields.items() if holds_messages(key, value)}
    rest = {key: value for key, value in fields.items() if key not in chats}
    if chats:
        tools = [tool for key in names.TOOLS for tool in as_tools(rest.pop(key, []), key)]
        return _chat_parts(chats, _texts(rest, left_out), tools)
    if not has_text_field(record) and not _is_list_of_strings(fields.get("data")):  # as UltraChat was first published
        keys = ", ".join(map(str, record)) or "none"
        raise UnknownShape(f'has neither "text" nor "messages"; its keys are {keys}. Name the field of text "text"')
    return [_text(record, fields, left_out)]


def _is_list_of_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(one, str) for one in value)


def _texts(fields: dict[str, Any], left_out: Callable[[str], None]) -> dict[str, str]:
    texts = {}
    for key, value in fields.items():
        if key in names.TOOLS and isinstance(value, str | list):
            text = "" if value in ([], "[]") else joined([spelt(value)])
        else:
            always = (key == "data" and _is_list_of_strings(value)) or (key == "source" and "target" in fields)
            text = field_text(key, value, left_out, always)
        if text:
            texts[key] = text
    return texts


def _text(record: dict[str, Any], fields: dict[str, Any], left_out: Callable[[str], None]) -> str:
    short = list[str]()
    texts = _texts(fields, short.append)
    if not texts.keys() & names.NAMED and not any(is_prose(text, names.LABEL_WORDS) for text in texts.values()):
        # Nothing else is the record's text, so a short one is no label.
        key = next((key for key in (*names.WHOLE, "code") if isinstance(fields.get(key), str)), None)
        is_page_number = key == "page" and fields[key].strip().isdigit()
        if key is not None and not is_page_number:
            texts, short = in_order(texts | {key: fields[key]}), [one for one in short if one != key]
        elif not texts and not any(fields.get(key) in ("", []) for key in names.NAMED):
            key = next((key for key in record if has_text_field([key])), "data")
            wanted = "a list of messages" if names.plain_name(key) in names.CHATS else "a string"
            raise ValueError(f'"{key}" must be {"text" if is_page_number else wanted}, not {record.get(key)!r:.40}')
    for key in short:
        left_out(key)
    if whole := max((key for key in names.WHOLE if key in texts), key=lambda key: len(texts[key]), default=None):
        # Alpaca's "text" is its other fields in a template. A short answer may occur in a passage by chance.
        repeated = {key for key, text in texts.items() if key != whole and text.strip() in texts[whole]}
        templated = not repeated.isdisjoint(names.PROMPTS)
        texts = {key: text for key, text in texts.items() if key not in repeated or not (templated or is_prose(text))}
    return joined(texts.values())


def _chat_parts(chats: dict[str, list[Message]], texts: dict[str, str], tools: list[Any]) -> list[str | Chat]:
    """Other fields' text becomes a message where the chat lacks that turn, and plain text otherwise."""

    def turn(role: str, keys: tuple[str, ...]) -> list[Message]:
        content = joined(texts.pop(key, "") for key in keys)
        return [{"role": role, "content": content}] if content else []

    threads = [messages for messages in chats.values() if messages]
    if threads and threads[0][0]["role"] == "assistant":
        opening = turn("user", names.PROMPTS)
    else:
        opening = threads.pop(0) if threads else []
    # A reply, such as "chosen", continues the opening; a list that has its own prompt stands alone.
    threads = [opening, *(opening + one if one[0]["role"] == "assistant" else one for one in threads)]
    asked = opening and opening[-1]["role"] == "user"
    said = joined(message["content"] for thread in threads for message in thread)
    texts = {key: text for key, text in texts.items() if text.strip() not in said or (asked and key in names.AFTER)}
    if asked:
        replies = [turn("assistant", (*names.REASONS, *names.ANSWERS))]
        replies += [turn("assistant", (key,)) for key in names.ALTERNATIVES]
        threads += [opening + reply for reply in replies if reply]
    threads = _without_repeats(threads)
    if threads and all(thread[0]["role"] != "system" for thread in threads):
        system = turn("system", names.SYSTEM)
        threads = [system + thread for thread in threads]
    before = joined(text for key, text in texts.items() if key in names.BEFORE)
    after = joined(text for key, text in texts.items() if key not in names.BEFORE)
    return [before, *(Chat(thread, tools) for thread in threads), after]


def _without_repeats(threads: list[list[Message]]) -> list[list[Message]]:
    """Drops each thread that another one starts with."""
    kept = list[list[Message]]()
    for thread in filter(None, threads):
        if not any(one[: len(thread)] == thread for one in kept):
            kept = [*(one for one in kept if thread[: len(one)] != one), thread]
    return kept
