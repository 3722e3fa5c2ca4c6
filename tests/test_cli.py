import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import qlinear
from qlinear.bench.chart import save_chart
from qlinear.bench.measure import HEADING, Row, model_shapes
from qlinear.cli import main


@pytest.mark.gpu
def test_bench_prints_and_saves_what_it_measured(tmp_path, capsys):
    files = ["--json", str(tmp_path / "rows.json"), "--chart", str(tmp_path / "chart.png")]
    main(["bench", "--shapes", "2048x4096", "--schemes", "w4a16", "w8a8-int8", "--batches", "1", "200", *files])
    rows = [Row(**row) for row in json.loads((tmp_path / "rows.json").read_text())["rows"]]
    assert capsys.readouterr().out.splitlines()[1:] == [HEADING, *map(str, rows)]
    assert [(row.scheme, row.m) for row in rows] == [("w4a16", 1), ("w4a16", 200), ("w8a8-int8", 1), ("w8a8-int8", 200)]
    assert all(0.001 < row.error < (0.003 if row.scheme == "w4a16" else 0.013) for row in rows)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_models_shapes_come_from_its_config_alone(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 1}
    transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert model_shapes(str(tmp_path)) == [(64, 64), (16, 64), (200, 64), (64, 200)]


def test_the_chart_names_every_scheme_and_shape(tmp_path):
    rows = [Row(scheme, n, 64, m, 0, 1, 0, 0, 2, "") for scheme in ("one", "two") for n in (16, 48) for m in (1, 8)]
    save_chart(rows, "title", tmp_path / "chart.svg")
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("one", "two", "N = 16", "N = 48"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "4096"], "not a shape"),
        (["--shapes", "0x64"], "not a positive"),
        (["--batches", "-1"], "not a positive"),
        (["--schemes", "w3"], "invalid choice"),
        (["--group-size", "48"], "group_size must be"),
        (["--json", "no/such/folder/rows.json"], "cannot write"),
        (["--chart", "chart.xyz"], "must end in"),
        ([], "no CUDA GPU"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        main(["bench", *arguments])
    assert message in f"{stop.value.code} {capsys.readouterr().err}"


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "qlinear", "bench", "--help"]
    assert "--shapes" in subprocess.check_output(command, text=True, cwd=Path(qlinear.__file__).parents[1])
