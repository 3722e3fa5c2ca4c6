"""Messages and tools, from the forms that data sets give them to the form that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from qlinear.corpus.fields import CHATS, METADATA, REASONS, WHOLE, by_plain_name, plain_name
from qlinear.textfiles import parse_json

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT gives a call a turn of its own
BODY_KEYS = frozenset(("content", "value", "tool_calls", "function_call"))
MEDIA = re.compile("image|audio|video|file")
KNOWN_ROLES = frozenset((*ROLES, *ROLES.values(), *CALLING_ROLES, "system", "developer"))
SPELT_MESSAGES = re.compile(rf"""\s*\[\s*\{{.*?["'](role|from)["']: ?["']({"|".join(KNOWN_ROLES)})["']""", re.DOTALL)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any]


def holds_messages(key: str, value: Any) -> bool:
    if key in METADATA:
        return False
    if isinstance(value, str):
        if key in WHOLE or not re.match(r"""\s*(\{|\[\s*([{\["']|\]\s*$))""", value):
            return False
        if key in CHATS:
            return True
        if isinstance(value := _decoded_if_json(value), str):
            return bool(SPELT_MESSAGES.match(value))  # as pandas writes them, which `as_messages` then refuses
    if key in CHATS:
        return isinstance(value, list | dict)
    first = value[0] if isinstance(value, list) and value else value
    keys = {plain_name(key): one for key, one in first.items() if one is not None} if isinstance(first, dict) else {}
    return plain_name(keys.get("role", keys.get("from"))) in KNOWN_ROLES and not BODY_KEYS.isdisjoint(keys)


def as_messages(value: Any, name: str) -> list[Message]:
    return [_message(one) for one in _listed(value, name, "messages")]


def as_tools(value: Any, key: str) -> list[Any]:
    tools = _listed(value, f'"{key}"', "tools")
    return [_function({"name": one} if isinstance(one, str) else one, key) for one in tools]


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(_without_nulls(value), ensure_ascii=False, default=str)


def _listed(value: Any, name: str, kind: str) -> list[Any]:
    """Tables keep a list, or each of its entries, as a JSON string."""
    if isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except json.JSONDecodeError as error:
            raise ValueError(f"{name} must be a list of {kind}, or that as JSON, not {value!r:.40}: {error}") from None
    return list(map(_decoded_if_json, value if isinstance(value, list) else [value] if value else []))


def _decoded_if_json(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return parse_json(value)
    return value


def _message(given: Any) -> Message:
    message = by_plain_name(given) if isinstance(given, dict) else {}
    role = message.pop("role", message.pop("from", None))
    if not isinstance(role, str) or BODY_KEYS.isdisjoint(map(plain_name, given)):
        raise ValueError('each message needs a "role" and a "content"')
    role = role.strip().lower()  # many templates drop a message whose role they do not know
    content = message.pop("content", "")
    content = message.pop("value", "") if content == "" else content
    calls = [one for key in ("tool_calls", "function_call") for one in _listed(message.pop(key, []), key, "calls")]
    if role in CALLING_ROLES:
        role = "assistant"
        if isinstance(made := _decoded_if_json(content), dict | list):
            content, calls = "", calls + _listed(made, "a call", "calls")
    message |= {"role": ROLES.get(role, role), "content": _content(content)}
    return message | {"tool_calls": list(map(_call, calls))} if calls else message


def _content(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_part, content))
    return spelt(content)


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _content(part)
    if isinstance(part.get("text"), str) or MEDIA.search(str(part.get("type") or list(_without_nulls(part)))):
        return str(part.get("text") or "")
    return next((part[key] for key in (*WHOLE, *REASONS) if isinstance(part.get(key), str)), None) or _content(part)


def _call(given: Any) -> dict[str, Any]:
    call = _function(given, "tool_calls")
    arguments = call["function"].get("arguments") or {}
    decoded = _without_nulls(_decoded_if_json(arguments))  # the OpenAI API sends a string, and templates want a dict
    call["function"]["arguments"] = decoded if isinstance(decoded, dict) else arguments
    return call


def _function(given: Any, key: str) -> dict[str, Any]:
    """A tool or a call, with the wrapping that ShareGPT leaves off."""
    tool = _without_nulls(given)
    if not isinstance(tool, dict) or not isinstance(function := _decoded_if_json(tool.get("function", tool)), dict):
        raise ValueError(f'each of the "{key}" must be an object, not {given!r:.40}')
    outside = tool if "function" in tool else {"type": "function"} | {key: tool[key] for key in {"id"} & tool.keys()}
    return outside | {"function": function}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every struct of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
