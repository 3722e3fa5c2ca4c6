import gzip
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from qlinear.corpus.json_records import json_records
from qlinear.corpus.sources import read_records
from qlinear.notices import Notices
from qlinear.textfiles import MAX_BLANK, MAX_CONFIG, MAX_DEPTH, read_config, read_text


def bomb(path, start, filler, megabytes):
    """Gzip files can be joined, so this compresses only one megabyte."""
    path.write_bytes(gzip.compress(start) + gzip.compress(filler * 1_000_000) * megabytes)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_characters_and_line_ends_survive_the_ends_of_blocks(tmp_path, encoding):
    (tmp_path / "a").write_bytes(("\ufeff" + "\U0001f600\r\n\u00e9\rab" * 70_000).encode(encoding))
    assert read_text(tmp_path / "a", 10**6) == "\U0001f600\n\u00e9\nab" * 70_000


@pytest.mark.parametrize(("name", "text"), [("a.toml", "a = [1]\r\n"), ("a", "a = [1]"), ("a.JSON", '{"a": [1]}')])
def test_configs(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-16"))
    assert read_config(tmp_path / name) == {"a": [1]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"a": 1, "a": 2}', "the key 'a' is given 2 times$"),
        ("a.json", "a = 1", "a config file is TOML, or JSON if"),
        ("a.toml", '{"a": 1}', "a config file is TOML, or JSON if"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.toml", "a = " + "[" * 100_000, "nested deeper"),
        ("a.toml", "a = " + "{a = " * 100_000, "nested deeper"),
        ("a.toml", "a." * 100_000 + "a = 1", "nested deeper"),
        ("a.toml", "[" + "'a' . \"b\"." * 100_000 + "a]", "nested deeper"),
        ("a.toml", "#" * (MAX_CONFIG + 1), "longer than the limit"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_configs(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_config(tmp_path / name)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 100_000])
def test_the_limit_on_nesting(tmp_path, name, depth):
    deepest, deeper = ('{"a":' * levels + "1" + "}" * levels for levels in (MAX_DEPTH, depth))
    (tmp_path / name).write_text(f"{deepest}\n{deeper}")
    records = read_records(str(tmp_path / name), Notices())
    assert next(records)[1] == json.loads(deepest)
    with pytest.raises(ValueError, match="line 2: nested deeper than the limit of 100"):
        next(records)


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
@pytest.mark.parametrize(
    ("start", "filler", "message"), [(b'["', b"a", "limit of 64,000,000"), (b"", b" ", f"limit of {MAX_BLANK:,}")]
)
def test_gzip_bombs(tmp_path, kind, start, filler, message):
    with pytest.raises(ValueError, match=message):
        list(read_records(str(bomb(tmp_path / f"a.{kind}.gz", start, filler, 2000)), Notices()))


def test_parquet_rows_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("qlinear.corpus.tables.MAX_RECORD", 1000)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 2000]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="its rows are longer than the limit"):
        list(read_records(str(tmp_path / "a.parquet"), Notices()))


def test_a_cell_past_the_default_limit_of_csv(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200_000)
    assert [row for _, row in read_records(str(tmp_path / "a.csv"), Notices())] == [{"text": "a" * 200_000}]


@pytest.mark.parametrize("size", range(1, 40, 3))
def test_json_is_the_same_wherever_it_is_cut(size):
    records = [{"a": [-1.5e-7, False, None, float("-inf")], "b": '\U0001f600"\\' * 9}, "text", [], {}] * 3
    for text in (json.dumps(records, indent=1), "\n".join(map(json.dumps, records))):
        chunks = (text[at : at + size] for at in range(0, len(text), size))
        assert [record for _, record in json_records(chunks, Path())] == records


def test_the_limit_on_evaluation_data(tmp_path, monkeypatch):
    local_tasks = pytest.importorskip("qlinear.evaluate.local_tasks")
    monkeypatch.setattr(local_tasks, "MAX_DATA_FILE", 100)
    (tmp_path / "lambada").mkdir()
    (tmp_path / "lambada" / "test.jsonl").write_text('{"text": "a b"}\n' * 10)
    with pytest.raises(ValueError, match="longer than the limit of 100 characters"):
        local_tasks.local_task("lambada_openai", tmp_path)
