"""The shapes of public data sets' records, and the text that each one gives."""

import json

import pytest

from qlinear.corpus.chats import Chat
from qlinear.corpus.records import record_parts
from qlinear.corpus.templating import templated
from tiny_checkpoints import add_tokenizer

Q, A, B, C, S = "Why is that so?", "It just is so.", "Nobody knows at all.", "A passage about it.", "Be very brief."
FUNCTION = {"name": "f", "description": "Finds a thing."}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, ASKS, GOOD, BAD = message("system", S), message("user", Q), message("assistant", A), message("assistant", B)
CALLS = message("assistant", "", tool_calls=[CALL])
TEXTS = {
    "page-number": ({"page": "7", "question": Q, "answer": A}, [Q, A]),
    "page-beside-unknown": ({"page": "7", "body": C}, [C]),
    "page-beside-short-text": ({"page": "7", "text": "Hi"}, ["Hi"]),
    "wikitext": ({"page": " = Title = "}, [" = Title = "]),
    "text-and-exchange": ({"text": C, "question": Q, "answer": "it"}, [Q, C, "it"]),
    "letter-case": ({"Answer": A, " QUESTION": Q, "System Prompt": S}, [S, Q, A]),
    "alpaca": ({"instruction": Q, "input": "", "output": "No", "text": f"# {Q} # No"}, [f"# {Q} # No"]),
    "dolly": ({"instruction": Q, "context": C, "response": A, "category": "closed_qa"}, [Q, C, A]),
    "openorca": ({"id": "flan.1", "system_prompt": S, "question": Q, "response": A}, [S, Q, A]),
    "math": ({"problem": Q, "level": "Level 5", "type": "Algebra", "solution": A, "answer": 42}, [Q, A, "42"]),
    "preference": ({"prompt": Q, "chosen": A, "rejected": B}, [Q, A, B]),
    "hh-rlhf": ({"chosen": A, "rejected": B}, [A, B]),
    "squad": ({"context": C, "question": Q, "answers": {"text": ["it", "it"], "answer_start": [3, 3]}}, [Q, C, "it"]),
    "mmlu": ({"question": Q, "subject": "logic", "choices": ["yes", "no"]}, [Q, "yes", "no"]),
    "c4": ({"text": C, "timestamp": "Thu Apr 25 12:57:54 UTC 2019", "url": "https://example.org/a"}, [C]),
    "pile": ({"text": C, "meta": {"note": B}}, [C]),
    "ultrachat-raw": ({"id": "1", "data": [Q, "No"]}, [Q, "No"]),
    "unknown-prose": ({"answer": A, "hint": [{"words": C}], "question": Q}, [Q, C, A]),
    "unspaced-prose": ({"question": Q, "hint": "\u4e2d\u6587" * 5}, [Q, "\u4e2d\u6587" * 5]),
    "translation": ({"source": "Hello", "target": "Hallo"}, ["Hello", "Hallo"]),
    "json-output": ({"prompt": Q, "output": '{"from": "USD", "value": 1}'}, [Q, '{"from": "USD", "value": 1}']),
    "tools": ({"query": Q, "tools": [FUNCTION]}, [json.dumps([FUNCTION]), Q]),
}
CHATS = {
    "ultrachat": ({"prompt": Q, "prompt_id": "f0", "messages": [ASKS, GOOD]}, [[ASKS, GOOD]]),
    "numinamath": ({"source": "amc", "problem": Q, "solution": A, "messages": [ASKS, GOOD]}, [[ASKS, GOOD]]),
    "ultrafeedback": (
        {"prompt": Q, "chosen": [ASKS, GOOD], "rejected": [ASKS, BAD], "messages": [ASKS, GOOD], "score_chosen": 8.0},
        [[ASKS, GOOD], [ASKS, BAD]],
    ),
    "replies": ({"prompt": [ASKS], "chosen": [GOOD], "rejected": BAD}, [[ASKS, GOOD], [ASKS, BAD]]),
    "text-prompt": ({"prompt": Q, "chosen": json.dumps([GOOD]), "rejected": [BAD]}, [[ASKS, GOOD], [ASKS, BAD]]),
    "text-replies": ({"messages": [ASKS], "chosen": A, "rejected": B}, [[ASKS, GOOD], [ASKS, BAD]]),
    "system": ({"system": S, "conversations": [{"From": "Human", "Value": Q}], "response": A}, [[SYSTEM, ASKS, GOOD]]),
    "parts": (
        {"messages": [message("user", [{"type": "image", "text": None}, {"type": "text", "text": Q}])]},
        [[ASKS]],
    ),
}


@pytest.mark.parametrize(("record", "texts"), TEXTS.values(), ids=TEXTS)
def test_records_of_text(record, texts):
    assert record_parts(record, pytest.fail) == ["\n".join(texts)]


@pytest.mark.parametrize(("record", "threads"), CHATS.values(), ids=CHATS)
def test_records_of_chats(record, threads):
    assert record_parts(record, pytest.fail) == ["", *(Chat(thread, []) for thread in threads), ""]


@pytest.mark.parametrize("key", ["text", "content", "flavour"])
def test_a_short_field_beside_the_text_is_a_label_and_is_reported(key):
    reported = []
    assert record_parts({key: "math", "question": Q, "answer": A}, reported.append) == [f"{Q}\n{A}"]
    assert reported == [key]


def test_text_beside_a_chat_is_kept():
    parts = record_parts({"context": C, "messages": [ASKS, GOOD], "critique": B}, pytest.fail)
    assert parts == [C, Chat([ASKS, GOOD], []), B]


@pytest.mark.parametrize("tools", [[TOOL], [FUNCTION | {"strict": None}], json.dumps([FUNCTION]), [json.dumps(TOOL)]])
@pytest.mark.parametrize(
    "call",
    [
        CALLS,
        message("assistant", None, tool_calls=json.dumps([CALL])),
        message("assistant", None, tool_calls=[CALL | {"function": {"name": "f", "arguments": '{"a": 1}'}}]),
        message("assistant", None, function_call={"name": "f", "arguments": {"a": 1, "b": None}}),
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
def test_tools_and_calls(tools, call):
    record = {"messages": [ASKS, call, {"from": "observation", "value": A}], "tools": tools}
    assert record_parts(record, pytest.fail)[1] == Chat([ASKS, CALLS, message("tool", A)], [TOOL])


@pytest.mark.parametrize("arguments", ["call.function.arguments | tojson", "'' + call.function.arguments"])
def test_templates_get_tools_and_the_arguments_that_they_want(tmp_path, arguments):
    template = "{{ tools[0].function.name }} {% for call in messages[0].tool_calls %}{{ ARGUMENTS }}{% endfor %}"
    tokenizer = add_tokenizer(tmp_path, template.replace("ARGUMENTS", arguments))
    assert templated(Chat([CALLS], [TOOL]), tokenizer) == ('f {"a": 1}', {})


def test_what_a_template_ignores_is_found(tmp_path):
    tokenizer = add_tokenizer(
        tmp_path, "{% for one in messages if one.role != 'system' %}{{ one.content }}{% endfor %}"
    )
    text, ignored = templated(Chat([SYSTEM, ASKS, CALLS | {"reasoning_content": B}], [TOOL]), tokenizer)
    assert text == Q
    assert ignored == {
        "tools": [json.dumps(TOOL)],
        "reasoning_content": [B],
        "tool_calls": [json.dumps([CALL])],
        "system messages": [S],
    }


def test_the_limits_on_keys(tmp_path):
    keys = {f"k{index}": Q * 3 for index in range(1001)}
    with pytest.raises(ValueError, match="limit of 1000"):
        record_parts(keys, pytest.fail)
    with pytest.raises(ValueError, match=r"limit of 100$"):
        templated(Chat([ASKS | keys], []), add_tokenizer(tmp_path, "t2"))
