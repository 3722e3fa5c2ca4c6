import gzip
import itertools
import json
import os

import pyarrow.parquet
import pytest
import tokenizers
import torch
import transformers

from qlinear.corpus.windows import calibration_windows
from qlinear.notices import Notices
from tiny_checkpoints import add_tokenizer

LINES = [" ".join(f"t{10 + 8 * line + word}" for word in range(8)) for line in range(10)]
CHATS = [[{"role": "user", "content": line[:15]}, {"role": "assistant", "content": line[16:]}] for line in LINES]
SHARE_GPT = [[{"from": "human", "value": line}] for line in LINES]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d7a' * 16}\nsize 12345\n"
EXPECTED = torch.arange(10, 90).view(2, 40)


@pytest.fixture
def tokenizer(tmp_path):
    return add_tokenizer(tmp_path / "tokenizer")


def jsonl(records):
    return "\n\n".join(map(json.dumps, records)) + "\n \n"


@pytest.mark.parametrize(("opener", "suffix"), [(open, ""), (gzip.open, ".gz")])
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
        ("a.json", jsonl(CHATS)),
        ("a.csv", "id,text\n" + "".join(f'7,"{line[:15]}\n{line[16:]}"\n' for line in LINES)),
        ("a.csv", "sep=;\n Question ;ANSWER;;\n;;;\n" + "".join(f"{line[:15]};{line[16:]};;\n" for line in LINES)),
        ("a.tsv", "\ttext\n" + "\n\n".join(f"7\t{line}" for line in LINES)),
        ("a.csv", "messages\n" + "\n".join('"' + json.dumps(chat).replace('"', '""') + '"' for chat in CHATS)),
        ("a.json", json.dumps(CHATS, indent=2)),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_files_as_people_save_them(tmp_path, name, text, encoding, opener, suffix):
    tokenizer = add_tokenizer(tmp_path, "{% for message in messages %}{{ message.content }} {% endfor %}")
    with opener(tmp_path / (name := name + suffix), "wt", encoding=encoding, newline="\r\n") as file:
        file.write(text)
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


@pytest.mark.parametrize("text", [jsonl({"text": line} for line in LINES), json.dumps([{"text": " ".join(LINES)}])])
def test_records_under_a_text_files_name_are_read_as_records(tmp_path, tokenizer, text):
    (tmp_path / "a.txt").write_text(text)
    assert torch.equal(calibration_windows(tmp_path / "a.txt", tokenizer, 2, 40, Notices()), EXPECTED)


def test_other_json_under_a_text_files_name_is_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text('{"t5": ' + " ".join(LINES))
    assert calibration_windows(tmp_path / "a.txt", tokenizer, 2, 40, notices := Notices())[0, 1] == 5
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
        ("a.bin", b"PAR1\0\0", "not text"),
        ("a.parquet", b"PAR1\0\0", "a.parquet cannot be read as Parquet"),
        ("a.txt.gz", gzip.compress(b"t1 t2", mtime=0)[:-4], "not a whole gzip file"),
        ("a.csv", b"t1 t2 t3,poem\nt1 t2 t3,code", "needs a header"),
        ("a.csv", b"id,text\n1,t1\n2,t1, t2", "line 3: not a valid table: 3 cells under a header of 2"),
        ("a.csv", b'text\n"t1\nt2', "line 2: not a valid table"),
        ("a.csv", b"text,text\nt1,t2", "same name"),
        ("a.csv", b"chosen\n\"[{'role': 'user', 'content': 't1'}]\"", "must be a list of messages, or that as JSON"),
        ("a.jsonl", b'{"text": "t1", "text": "t2"}', "line 1: the key 'text' is given 2 times"),
        ("a.jsonl", b'{"text": "t1", "Text": "t2"}', "line 1: the key 'text' is given 2 times"),
        ("a.jsonl", b'{"page": "7"}', "must be text, not '7'"),
        ("a.json", b'{"data": [{"text": "t1"}]}', "its keys are data"),
        ("a.json", b'["t1", "t2"', "not valid JSON"),
        ("a.jsonl", b'{"text": "t1"}\n{"text":', "line 2: not valid JSON"),
        ("a.jsonl", b'\n{"body": "t1"}', 'line 2 has neither "text" nor "messages"; its keys are body'),
        ("a.jsonl", b'{"messages": ["t1"]}', 'needs a "role"'),
        ("a.jsonl", b"7", "neither text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "text": "t1"}]}', 'line 1: each message needs .* a "content"'),
        ("a.jsonl", b'{"text": null}', '"text" must be a string, not None'),
        ("a.jsonl", b'{"messages": "t1"}', '"messages" must be a list of messages'),
        ("a.jsonl", b'{"text": "t1 \\ud83d"}', "line 1 has .* half of a character"),
        ("a.jsonl", b'[\n"t1"\n]', "one whole record on each line"),
        ("a.json", b'[\n"t1",\n"t2"\n"t3"\n]', "line 4: not valid JSON"),
    ],
)
def test_bad_files(tmp_path, tokenizer, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        calibration_windows(tmp_path / name, tokenizer, 2, 40, Notices())


def test_parquet(tmp_path):
    template = (
        "{% for tool in tools or [] %}{{ tool.function.parameters | join(' ') }} {% endfor %}"
        "{% for message in messages %}{{ 't2 ' if 'name' in message }}{{ message.content }} {% endfor %}"
    )
    rows = [
        {"messages": [{"role": "user", "content": LINES[0], "name": "a"}], "tools": [{"parameters": {"t3": 1}}]},
        {"messages": None, "tools": None},
        {"messages": [{"role": "user", "content": LINES[1]}], "tools": [{"parameters": {"t4": 1}}]},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    windows = calibration_windows(tmp_path / "a.parquet", add_tokenizer(tmp_path, template), 1, 19, Notices())
    assert windows.tolist() == [[3, 2, *range(10, 18), 4, *range(18, 26)]]


def test_a_title_above_a_single_column_with_commas(tmp_path, tokenizer):
    (tmp_path / "a.csv").write_text("Our notes\n\ntext\nt5, t6\ntext\nt7")
    assert calibration_windows(tmp_path / "a.csv", tokenizer, 1, 4, notices := Notices()).tolist() == [[5, 0, 6, 7]]
    assert "above the header" in notices.lines()[0]


@pytest.mark.parametrize("suffix", ["", ".txt", ".json", ".jsonl", ".jsonl.gz", ".csv", ".parquet"])
def test_a_git_lfs_pointer(tmp_path, tokenizer, suffix):
    (tmp_path / f"a{suffix}").write_text(POINTER)
    with pytest.raises(ValueError, match="is a Git LFS pointer"):
        calibration_windows(tmp_path / f"a{suffix}", tokenizer, 2, 40, Notices())


@pytest.mark.parametrize("name", ["train.parquet", "train.txt"])
def test_a_git_lfs_pointer_in_a_data_set(tmp_path, tokenizer, name):
    pytest.importorskip("datasets")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / name).write_text(POINTER)
    with pytest.raises(ValueError, match="is a Git LFS pointer"):
        calibration_windows(tmp_path / "set", tokenizer, 2, 40, Notices())


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({one: index for index, one in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \t\n" * 99, "is blank"),
        ("Title" + " " * 99, "one repeated token"),
        ("a" * 99, "one repeated token"),
        ("hello " * 99, "one repeated token or word, 'hello'"),
        ("\u4e2d" * 99, "one repeated token"),
    ],
    ids=["blank", "nearly-blank", "letter", "word", "character"],
)
def test_text_without_variety(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        calibration_windows(tmp_path / "a.txt", byte_tokenizer(), 2, 40, Notices())


def test_two_words_are_enough(tokenizer):
    assert calibration_windows(["t5 t6 " * 20], tokenizer, 1, 40, Notices()).tolist() == [[5, 6] * 20]


def test_blank_chats_do_not_hide_behind_a_template(tmp_path):
    tokenizer = add_tokenizer(tmp_path, "t2 t3 t4")
    with pytest.raises(ValueError, match="is blank"):
        calibration_windows([[{"role": "user", "content": " "}]] * 40, tokenizer, 2, 40, Notices())


def test_endless_empty_records(tokenizer):
    with pytest.raises(ValueError, match="limit of 100,000 records"):
        calibration_windows(itertools.repeat(""), tokenizer, 2, 40, Notices())


@pytest.mark.parametrize("as_records", [False, True])
@pytest.mark.parametrize("repeats", [40, 100_000])
def test_windows_come_from_all_over_the_text_and_little_else_is_tokenized(tokenizer, monkeypatch, repeats, as_records):
    sizes, call = [], type(tokenizer).__call__
    spy = lambda self, texts, **options: sizes.extend(map(len, texts)) or call(self, texts, **options)  # noqa: E731
    monkeypatch.setattr(type(tokenizer), "__call__", spy)
    parts = [f"t{tens}0 t{tens}1 t{tens}2 t{tens}3 " * 10 for tens in range(1, 5) for _ in range(repeats // 10)]
    windows = calibration_windows(parts if as_records else ["".join(parts)], tokenizer, 16, 8, notices := Notices())
    assert all(3 <= count <= 5 for count in (windows[:, 0] // 10).bincount()[1:]) and windows.max() == 43
    assert sum(sizes) < 300_000 and not notices


@pytest.mark.parametrize("limit", ["READ_CHARACTERS", "READ_RECORDS"])
def test_an_endless_source_is_read_up_to_a_limit(tokenizer, monkeypatch, limit):
    monkeypatch.setattr(f"qlinear.corpus.sampling.{limit}", 10)
    assert calibration_windows(itertools.cycle(LINES), tokenizer, 50, 40, notices := Notices()).shape == (50, 40)
    assert "Shuffle it if it is sorted" in notices.lines()[0]


def test_a_json_array_is_read_no_further(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("qlinear.corpus.sampling.READ_RECORDS", 10)
    (tmp_path / "a.json").write_bytes(json.dumps(LINES * 30_000).encode()[:-1] + b"\xff")
    assert calibration_windows(tmp_path / "a.json", tokenizer, 2, 40, Notices()).shape == (2, 40)


def test_what_the_template_ignores_follows_the_chat(tmp_path):
    tokenizer = add_tokenizer(tmp_path, "{{ messages[-1].content }} ")
    record, notices = {"system": "t5 t6", "messages": [{"role": "user", "content": "t7 t8"}]}, Notices()
    assert calibration_windows([record], tokenizer, 1, 4, notices).tolist() == [[7, 8, 5, 6]]
    assert "ignores system messages" in notices.lines()[0]


@pytest.mark.parametrize("extra", [{"counts": {"The": 1, "the": 2}}, {"conversation": "[12]"}])
def test_odd_fields_beside_the_text_are_no_error(tokenizer, extra):
    assert torch.equal(
        calibration_windows([{"text": line} | extra for line in LINES], tokenizer, 2, 40, Notices()), EXPECTED
    )


def test_windows_are_framed_as_the_tokenizer_frames_a_text(tokenizer):
    tokenizer.bos_token, tokenizer.eos_token = "t1", "t2"
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "t1 $A t2", special_tokens=[("t1", 1), ("t2", 2)]
    )
    assert calibration_windows(LINES, tokenizer, 2, 5, Notices()).tolist() == [[1, 10, 11, 12, 2], [1, 49, 50, 51, 2]]
