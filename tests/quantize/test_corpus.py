import json
import os

import pytest
import torch

from checkpoints import add_tokenizer
from qlinear.notices import Notices
from qlinear.quantize.corpus import calibration_windows

LINES = [" ".join(f"t{10 + 8 * line + word}" for word in range(8)) for line in range(10)]
CHATS = [[{"role": "user", "content": line[:15]}, {"role": "assistant", "content": line[16:]}] for line in LINES]
SHARE_GPT = [[{"from": "human", "value": line}] for line in LINES]
EXPECTED = torch.arange(10, 90).view(2, 40)


@pytest.fixture
def tokenizer(tmp_path):
    return add_tokenizer(tmp_path / "tokenizer")


def jsonl(records):
    return "\n\n".join(map(json.dumps, records)) + "\n \n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n\n".join(LINES)),
        ("a.jsonl", jsonl({"text": line, "id": 1} for line in LINES)),
        ("a.JSONL", jsonl({"messages": chat} for chat in CHATS)),
        ("a.jsonl", jsonl({"conversations": chat} for chat in SHARE_GPT)),
        ("a.jsonl", jsonl({"question": line[:15], "answer": line[16:]} for line in LINES)),
        ("a.jsonl", jsonl({"prompt": line[:15], "response": line[16:]} for line in LINES)),
        ("a.json", jsonl(LINES)),
        ("a.json", json.dumps(CHATS, indent=2)),
    ],
    ids=["text", "records", "chats", "sharegpt", "pairs", "responses", "lines", "array"],
)
def test_files_as_people_save_them(tmp_path, name, text, encoding):
    tokenizer = add_tokenizer(tmp_path, "{% for message in messages %}{{ message.content }} {% endfor %}")
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    notices = Notices()
    assert torch.equal(calibration_windows(tmp_path / name, tokenizer, 2, 40, notices), EXPECTED) and not notices


@pytest.mark.parametrize(
    "keys",
    ["instruction input response", "instruction context output", "prompt answer", "question context answer", "prompt"],
)
def test_every_part_of_an_exchange_is_read(tokenizer, keys):
    keys = keys.split()
    parts = [line.split(" ", len(keys) - 1) for line in LINES]
    records = [{"id": 1, "input": None} | dict(zip(keys, one, strict=True)) for one in parts]
    assert torch.equal(calibration_windows(records, tokenizer, 2, 40, Notices()), EXPECTED)


def test_a_part_that_is_no_string_is_reported_once(tokenizer):
    records, notices = [{"question": line, "context": {"title": []}} for line in LINES], Notices()
    assert torch.equal(calibration_windows(records, tokenizer, 2, 40, notices), EXPECTED)
    assert [line.split(";")[0] for line in notices.lines()] == ['"context" is left out where it is not a string']


def test_chats_go_through_the_template(tmp_path):
    template = (
        "{% for message in messages %}{{ 't2' if message.role == 'user' else 't3' }} {{ message.content }} {% endfor %}"
    )
    capitalized = [[message | {"role": message["role"].title()} for message in chat] for chat in CHATS]
    for chats in (CHATS, capitalized):
        windows = calibration_windows(chats, add_tokenizer(tmp_path, template), 1, 40, Notices())
        assert windows[0, :11].tolist() == [2, 10, 11, 12, 13, 3, 14, 15, 16, 17, 2]


def test_chats_without_a_template_are_joined_and_reported(tokenizer):
    notices = Notices()
    assert torch.equal(calibration_windows(CHATS, tokenizer, 2, 40, notices), EXPECTED)
    assert notices.lines() == [
        "the model has no chat template, so the messages are joined as plain text: the given text"
    ]


def test_records_under_a_text_files_name_are_reported(tmp_path, tokenizer):
    (tmp_path / "a.jsonl.txt").write_text(jsonl({"text": line} for line in LINES))
    calibration_windows(tmp_path / "a.jsonl.txt", tokenizer, 2, 40, notices := Notices())
    assert "read as plain text" in notices.lines()[0]


def test_a_pipe(tokenizer):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as file:
        file.write("\n".join(LINES))
    with os.fdopen(reader):
        assert torch.equal(calibration_windows(f"/dev/fd/{reader}", tokenizer, 2, 40, Notices()), EXPECTED)


@pytest.mark.parametrize(("name", "message"), [("", "name is empty"), ("absent.txt", "does not exist")])
def test_bad_names(tokenizer, name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        calibration_windows(name, tokenizer, 2, 40, Notices())


def test_a_data_set(tmp_path, tokenizer):
    pytest.importorskip("datasets")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    for name in (f"{tmp_path}/set", f"{tmp_path}/set::train"):
        assert torch.equal(calibration_windows(name, tokenizer, 2, 40, Notices()), EXPECTED)


@pytest.mark.parametrize(("count", "length", "shape"), [(5, 40, (2, 40)), (2, 512, (1, 80))])
def test_too_little_text_is_reported(tokenizer, count, length, shape):
    notices = Notices()
    assert calibration_windows(LINES, tokenizer, count, length, notices).shape == shape
    assert f"too little calibration text: {shape[0]} x {shape[1]} tokens, not {count} x {length}" in notices.lines()[0]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"t1 t2\n\n", "has 2 tokens, too few"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.parquet", b"PAR1\0\0", "not text"),
        ("a.jsonl", b'{"text": "t1"}\n{"text":', "line 2: not valid JSON"),
        ("a.jsonl", b'\n{"body": "t1"}', 'line 2 has neither "text" nor "messages"; its keys are body'),
        ("a.jsonl", b'{"messages": ["t1"]}', 'needs a "role"'),
        ("a.jsonl", b"7", "neither text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "text": "t1"}]}', 'line 1: each message needs .* a "content"'),
        ("a.jsonl", b'{"text": null}', '"text" must be a string, not None'),
        ("a.jsonl", b'{"messages": "[]"}', '"messages" must be a list of messages'),
        ("a.jsonl", b'{"text": "t1 \\ud83d"}', "line 1 has .* half of a character"),
        ("a.jsonl", b'[\n"t1"\n]', "one whole record on each line"),
        ("a.json", b'[\n"t1",\n"t2"\n"t3"\n]', "line 4: not valid JSON"),
    ],
)
def test_bad_files(tmp_path, tokenizer, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        calibration_windows(tmp_path / name, tokenizer, 2, 40, Notices())
