"""A chat as the text that the model sees, with whatever its template leaves out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from qlinear.corpus.chats import Chat, Message, spelt
from qlinear.corpus.fields import ALWAYS_TEXT, LABEL_WORDS, WHOLE, is_prose

MAX_TEXT_KEYS = 100  # each costs one more run of the template


def plain_texts(chat: Chat) -> Iterator[str]:
    yield from map(spelt, chat.tools)
    for message in chat.messages:
        yield from (spelt(message[key]) for key in _text_keys(message))


def templated(chat: Chat, tokenizer: Any) -> tuple[str, dict[str, list[str]]]:
    """The template's text, and by name the parts of the chat that make no difference to it."""
    try:
        text = _render(chat, tokenizer)
    except Exception as error:  # templates raise what they like
        chat = chat._replace(messages=list(map(_with_string_arguments, chat.messages)))  # as DeepSeek's want them
        if (retried := _attempt(chat, tokenizer)) is None:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        text = retried
    ignored = dict[str, list[str]]()
    if chat.tools and _attempt(chat._replace(tools=[]), tokenizer) == text:
        ignored["tools"] = list(map(spelt, chat.tools))
    keys = dict.fromkeys(key for message in chat.messages for key in _text_keys(message) if key != "content")
    if len(keys) > MAX_TEXT_KEYS:
        raise ValueError(f"its messages have more keys of text than the limit of {MAX_TEXT_KEYS}")
    for key in keys:
        without = [{name: one for name, one in message.items() if name != key} for message in chat.messages]
        if _attempt(chat._replace(messages=without), tokenizer) == text:
            ignored[key] = [spelt(message[key]) for message in chat.messages if message.get(key)]
    # Templates trim and escape content, so markers stand in for it.
    marked = [one | {"content": one["content"] and f"qlinear{index}x"} for index, one in enumerate(chat.messages)]
    if (probe := _attempt(chat._replace(messages=marked), tokenizer)) is not None:
        shown = set(map(int, re.findall(r"qlinear(\d+)x", probe, re.IGNORECASE)))
        for index, message in enumerate(chat.messages):
            if index not in shown and message["content"]:
                ignored.setdefault(f"{message['role']} messages", []).append(message["content"])
    return text, ignored


def _render(chat: Chat, tokenizer: Any) -> str:
    return str(tokenizer.apply_chat_template(chat.messages, tools=chat.tools or None, tokenize=False))


def _attempt(chat: Chat, tokenizer: Any) -> str | None:
    with suppress(Exception):
        return _render(chat, tokenizer)
    return None


def _with_string_arguments(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": spelt(call["function"]["arguments"])}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _text_keys(message: Message) -> list[str]:
    others = [
        key
        for key, value in message.items()
        if key != "content" and isinstance(value, str) and value
        if key in ALWAYS_TEXT or key in WHOLE or is_prose(value, LABEL_WORDS)
    ]
    return [*others, *(key for key in ("content", "tool_calls") if key in message)]
