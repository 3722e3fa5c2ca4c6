import json
import os
import re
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
from tiny_checkpoints import FIRST, Folder, add_tokenizer, as_gptq, failure, float_model, gptq_config


@pytest.mark.gpu
def test_bench_prints_and_saves_what_it_measured(tmp_path, capsys):
    files = ["--json", str(tmp_path / "rows.json"), "--chart", str(tmp_path / "chart.png")]
    main(["bench", "--shapes", "2048x4096", "--schemes", "w4a16", "w8a8-int8", "--batches", "1", "200", *files])
    rows = [Row(**row) for row in json.loads((tmp_path / "rows.json").read_text())["rows"]]
    assert capsys.readouterr().out.splitlines()[1:] == [HEADING, *map(str, rows)]
    assert [(row.scheme, row.m) for row in rows] == [("w4a16", 1), ("w4a16", 200), ("w8a8-int8", 1), ("w8a8-int8", 200)]
    assert all(0.001 < row.error < (0.003 if row.scheme == "w4a16" else 0.013) for row in rows)
    assert [row.pytorch_microseconds is not None for row in rows] == [True, True, False, True]  # int8 needs M > 16
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_models_shapes_come_from_its_config_alone(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 200, "num_attention_heads": 4, "num_key_value_heads": 1}
    transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert model_shapes(str(tmp_path)) == ([(64, 64), (16, 64), (200, 64), (64, 200)], [])
    transformers.GptOssConfig(**sizes, head_dim=16, num_hidden_layers=2, num_local_experts=6).save_pretrained(tmp_path)
    assert model_shapes(str(tmp_path)) == ([(64, 64), (16, 64)], [(6, 4, 64, 200)])


@pytest.mark.gpu
def test_bench_times_a_block_of_experts(tmp_path, capsys):
    files = ["--json", str(tmp_path / "rows.json"), "--chart", str(tmp_path / "chart.svg")]
    main(["bench", "--experts", "16x2x1024x512", "--schemes", "w4a16", "fp8-block", "--batches", "1", "200", *files])
    rows = json.loads((tmp_path / "rows.json").read_text())["experts"]
    assert len(rows) == 4 and len(capsys.readouterr().out.splitlines()) == 6
    assert all(0.001 < row["error"] < (0.01 if row["scheme"] == "w4a16" else 0.065) for row in rows)
    assert rows[0]["kernels"] == ["direct"] * 2 and "16x2x1024x512" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("sizes", ["8x2x64", "2x8x64x64", "2000x2x64x64", "8x0x64x64"])
def test_bench_refuses_a_block_that_cannot_be(sizes):
    assert failure("bench", "--experts", sizes) == 2


def test_inspect_shows_experts_together_unless_they_run_one_by_one(tmp_path, capsys):
    def group(name):
        return 32 if "1.mlp.experts.2.down" in name else 64

    settings = gptq_config(dynamic={r"+:.*1\.mlp\.experts\.2\.down.*": {"group_size": 32}})
    main(
        [
            "inspect",
            str(Folder.quantized(tmp_path, settings, as_gptq, "qwen3_moe", group=group).path),
            "--device",
            "cpu",
        ]
    )
    shown = capsys.readouterr().out
    assert re.search(r"0.mlp.experts.\{0..3\}.down_proj +128 x 64 .* grouped direct +grouped wgmma16-", shown)
    assert re.search(r"1.mlp.experts.\{0..3\}.up_proj .* grouped \w+-", shown) and "1.mlp.experts.2.down_proj" in shown
    assert re.search("one at a time.*group sizes differ.*layers.1.mlp.experts", shown) and "32 layers" in shown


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
        (["--group-size", "64", "--schemes", "fp8-block"], "128 or -1"),
        (["--group-size", "64"], "no CUDA GPU"),
        ([], "no CUDA GPU"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        main(["bench", *arguments])
    assert message in f"{stop.value.code} {capsys.readouterr().err}"


@pytest.fixture
def checkpoint(tmp_path):
    return Folder.quantized(tmp_path / "in", gptq_config(desc_act=True), as_gptq, kind="qwen2", act_order=True)


def test_inspect_shows_every_layer_and_every_problem(checkpoint, device, capsys):
    main(["inspect", str(checkpoint.path), "--device", device, "--scheme", "w4a8-int8"])
    shown = capsys.readouterr().out
    row = rf"{FIRST} +128 x 128 +w4a8-int8, groups of 64, act-order +int8, per token +0.01 MiB +(fused|stream)-\S+ +\S+"
    assert re.search(row, shown) and "14 layers" in shown
    assert re.search(r"model.embed_tokens.weight +F32 \[96, 128\]", shown) and "Problems: none" in shown

    checkpoint.tensors[f"{FIRST}.scales"][0, 0] = torch.nan
    del checkpoint.tensors["model.norm.weight"]
    assert failure("inspect", checkpoint.write(), "--device", device) == 1
    problems = capsys.readouterr().out.partition("Problems:")[2]
    assert "model.norm.weight is missing" in problems and f"{FIRST}.scales is invalid: NaN" in problems


def test_pack_converts_there_and_back_with_the_other_files(checkpoint, tmp_path, device, capsys):
    (checkpoint.path / "chat_template.jinja").write_text("template")
    (tmp_path / "private").write_text("private")
    (checkpoint.path / "README.md").symlink_to(tmp_path / "private")
    main(["pack", str(checkpoint.path), str(tmp_path / "packed"), "--device", device])
    main(["pack", str(tmp_path / "packed"), str(tmp_path / "back"), "--to", "gptq", "--device", device])

    assert "does not need them: README.md" in capsys.readouterr().out
    names = {"chat_template.jinja", "config.json", "generation_config.json", "model.safetensors"}
    assert {path.name for path in (tmp_path / "back").iterdir()} == names
    torch.testing.assert_close(Folder(tmp_path / "back").tensors, checkpoint.tensors, rtol=0, atol=0)
    checkpoint.check(qlinear.from_pretrained(tmp_path / "packed"))


def test_pack_leaves_nothing_behind_when_it_fails(checkpoint, tmp_path):
    float_model().save_pretrained(tmp_path / "float")
    assert "no quantized layer" in failure("pack", tmp_path / "float", tmp_path / "out")
    assert "holds the input" in failure("pack", checkpoint.path, checkpoint.path, "--overwrite")
    assert "not an empty folder" in failure("pack", checkpoint.path, tmp_path / "float")
    assert "act-order" in failure("pack", checkpoint.path, tmp_path / "out", "--to", "compressed-tensors")
    assert "not quantized again" in failure("pack", checkpoint.path, tmp_path / "out", "--scheme", "w8a16")
    checkpoint.tensors[f"{FIRST}.scales"][0, 0] = torch.nan
    assert "NaN" in failure("pack", checkpoint.write(), tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"in", "float"}


def test_generate_prints_what_the_model_writes(tmp_path, device, capsys):
    Folder.quantized(tmp_path, gptq_config(), as_gptq)
    command = ["generate", str(tmp_path), "--prompt", "t5 t9", "--max-new-tokens", "4", "--device", device]
    assert "--tokenizer" in failure(*command)
    add_tokenizer(tmp_path)
    capsys.readouterr()
    main(command)
    model = qlinear.from_pretrained(tmp_path, device_map=device).to(
        torch.bfloat16 if device == "cuda" else torch.float32
    )
    tokens = model.generate(torch.tensor([[5, 9]], device=device), max_new_tokens=4)[0, 2:]
    assert capsys.readouterr().out.split() == [f"t{token}" for token in tokens.tolist()]


def test_a_prompt_in_another_encoding_is_refused(tmp_path):
    assert "not UTF-8" in failure("generate", tmp_path, "--prompt", os.fsdecode("café".encode("latin-1")))


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "qlinear", "bench", "--help"]
    assert "--shapes" in subprocess.check_output(command, text=True, cwd=Path(qlinear.__file__).parents[1])
