import errno
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import qlinear
from architectures import tiny_model
from qlinear.cli import main
from qlinear.hf.tokenizer import load_tokenizer
from qlinear.models.rules import load_rules
from qlinear.scheme import presets
from tiny_checkpoints import (
    CONFIGS,
    FIRST,
    Folder,
    add_tokenizer,
    assert_same_layers,
    distance,
    failure,
    float_model,
    logits,
    quantized_layers,
)

TEXT = [" ".join(f"t{token}" for token in torch.randint(3, 96, (1024,), generator=torch.Generator().manual_seed(0)))]
CALIBRATED = {"calibration": TEXT, "samples": 64, "seq_len": 16}


def source(path, kind="llama", **changes):
    with mock.patch.dict(CONFIGS, qwen2_moe=CONFIGS["qwen3_moe"] | {"shared_expert_intermediate_size": 64}):
        model = float_model(kind, **changes)
    model.save_pretrained(path / "in")
    add_tokenizer(path / "in", "{{ messages }}")
    return model


def quantize(path, config="w4a16", out="out", **keywords):
    summary = qlinear.quantize_checkpoint(path / "in", path / out, config, **{"device": "cpu"} | keywords)
    return summary, qlinear.from_pretrained(path / out)


def config_file(path, text, name="config.toml"):
    (path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path / name


@pytest.mark.parametrize("name", presets())
def test_every_preset_gives_what_quantizing_in_memory_gives(tmp_path, name):
    expected = source(tmp_path, intermediate_size=256)
    qlinear.quantize_model(expected, name, skip="lm_head")
    summary, model = quantize(tmp_path, name)
    assert_same_layers(model, expected)
    assert torch.equal(logits(model), logits(expected))
    assert Folder(tmp_path / "out").settings["quant_method"] == "compressed-tensors"
    assert sum(tensor.nbytes for tensor in Folder(tmp_path / "out").tensors.values()) == summary.bytes_after


@pytest.mark.parametrize("kind", CONFIGS)
def test_calibration_beats_rounding_on_every_architecture(tmp_path, device, kind, monkeypatch):
    original, tokenizer = source(tmp_path, kind), add_tokenizer(tmp_path / "in")
    # For Qwen2, transformers would read the tokenizer's file as one of Qwen's own kind.
    monkeypatch.setattr("qlinear.offline.quantize.load_tokenizer", lambda *_, **__: tokenizer)
    (rounded, plain), (summary, calibrated) = (
        quantize(tmp_path, out=out, group_size=64, device=device, **keywords)
        for out, keywords in (("a", {}), ("b", CALIBRATED))
    )
    assert summary.layers.keys() == rounded.layers.keys() == quantized_layers(calibrated).keys()
    assert any("experts.3." in name for name in summary.layers) == ("num_experts_per_tok" in CONFIGS[kind])
    tokens = torch.tensor([int(word[1:]) for word in TEXT[0].split()]).view(64, 16)
    with torch.no_grad():
        errors = [distance(model(tokens).logits, original(tokens).logits) for model in (calibrated, plain)]
    assert errors[0] < 0.9 * errors[1] < 0.25


@pytest.mark.parametrize(
    ("text", "static"),
    [
        ('scheme = "fp8-tensor"', True),
        ('scheme = "fp8-block"', False),
        ('scheme = "w8a8-int8"\nstatic_activations = true\nsymmetric_activations = false', True),
    ],
)
def test_calibration_gives_static_scales_where_the_scheme_needs_them(tmp_path, device, text, static):
    original = source(tmp_path)
    _, model = quantize(tmp_path, config_file(tmp_path, text), device=device, **CALIBRATED)
    assert {layer.input_range is not None for layer in quantized_layers(model).values()} == {static}
    assert distance(logits(model), logits(original)) < 0.09


@pytest.mark.parametrize("scheme", ["w4a16", "fp8-tensor"])
def test_an_expert_that_gets_no_token_is_rounded_and_reported(tmp_path, scheme):
    original = source(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=1)
    summary, model = quantize(tmp_path, scheme, calibration=["t5 t6 " * 20], samples=1, seq_len=40)
    assert "no calibration token reached these" in str(summary) and len(quantized_layers(model)) == 2 * (4 + 24)
    for projection in model.model.layers[0].mlp.experts.projections() if scheme == "fp8-tensor" else ():
        (only,) = {layer.packed.static_range() for layer in projection.layers}  # as none had many tokens
        assert only.scale > 0 and distance(logits(model), logits(original)) < 0.2


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_may_be_skipped_one_by_one(tmp_path, kind):
    original = source(tmp_path, kind)
    _, model = quantize(tmp_path, "w8a16", skip=["experts.1", "layers.1.mlp.experts"])
    assert sum("experts" in name for name in quantized_layers(model)) == 9
    assert distance(logits(model), logits(original)) < 0.02


def test_a_config_file_gives_each_layer_its_scheme(tmp_path):
    source(tmp_path)
    text = """
scheme = "w4a16"
skip = "layers.0.mlp"

[[layers]]
match = ["down_proj", "lm_head"]
scheme = "fp8-channel"

[[layers]]
match = "*_proj"
symmetric = false
"""
    summary, model = quantize(tmp_path, config_file(tmp_path, text), group_size=32, skip="1.self_attn.v_proj")
    schemes = {name: str(layer.scheme) for name, layer in quantized_layers(model).items()}
    assert len(schemes) == 11 and schemes[FIRST] == "w4a16-asym, groups of 32"
    assert schemes["lm_head"] == schemes["model.layers.1.mlp.down_proj"] == "fp8-channel, per channel"
    assert summary.vllm.lines() == [
        "it fuses q/k/v and gate/up, so the parts need one scheme: model.layers.1.self_attn.q_proj"
    ]


@pytest.mark.parametrize("name", presets())
def test_a_copy_of_a_preset_is_a_config_file(name):
    assert load_rules(Path(__file__).parents[2] / "quant_configs" / f"{name}.toml") == load_rules(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scheme = "w4a16"\ngroupsize = 64', "unknown key 'groupsize'. Did you mean 'group_size'?"),
        ('scheme = "w4a61"', "unknown scheme 'w4a61'. Did you mean 'w4a16'?"),
        ('scheme = "w4a16"\nskip = ["lm_haed"]', "'lm_haed' matches no module of the model. Did you mean 'lm_head'?"),
        ('scheme = "w4a16"\n[[layers]]\nmatch = "mlp.dwn_proj"', "Did you mean 'mlp.down_proj'?"),
        ('scheme = "w4a16"\n[[layers]]\nmatch = "mlp"\nskip = "a"', "Put it above the first [[layers]]"),
        ('scheme = "w4a16"\n[[layers]]\nscheme = "w8a16"', "needs a pattern"),
        ('scheme = "w4a16"\n[layers]\nmatch = "mlp"', "write [[layers]]"),
        ('scheme = "w4a16"\ngroup_size = "64"', "group_size must be an int"),
        ('scheme = "w4a16"\nstatic_activations = true', "cannot be static"),
        ('scheme = "w8a8-int8"\nstatic_activations = true', "needs calibration text"),
        ('scheme = "w4a16"\nskip = "layers"', "no layer is left"),
        ("group_size = 64", "needs a scheme"),
        pytest.param("skip = " + "[" * 5000, "nested deeper than the limit", id="deep"),
        ("scheme: w4a16", "a config file is TOML"),
    ],
)
def test_bad_config_files(tmp_path, text, message):
    source(tmp_path)
    assert message in failure("quantize", tmp_path / "in", tmp_path / "out", "--config", config_file(tmp_path, text))
    assert not (tmp_path / "out").exists()


def test_the_command_shows_its_plan_and_then_its_summary(tmp_path, capsys):
    source(tmp_path, intermediate_size=200, num_hidden_layers=1, hidden_size=192)
    command = ["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--config", "w4a8-fp8"]
    main([*command, "--dry-run"])
    plan = capsys.readouterr().out
    assert not (tmp_path / "out").exists() and "Dry run" in plan
    main([*command, "--layers"])
    summary, errors = capsys.readouterr()
    assert "qlinear:" not in errors and summary.splitlines()[-1].startswith("Warning: ")
    for shown in (plan, summary):
        assert "do not divide K = 192, so these layers get groups of 64" in shown
        assert "do not divide K = 200, so these layers get one scale per channel" in shown
        assert "vLLM: its W4A8 FP8 needs groups of 128" in shown and "to quantize it): lm_head" in shown
    before, after = ((tmp_path / name / "model.safetensors").stat().st_size / 2**20 for name in ("in", "out"))
    assert f"{before:.1f} MiB -> {after:.1f} MiB" in summary and f"{before:.1f} MiB -> about {after:.1f} MiB" in plan
    assert "weight error" in summary and FIRST not in plan.partition("Warning")[0].partition("vLLM")[0]
    assert {path.name for path in (tmp_path / "in").iterdir()} == {path.name for path in (tmp_path / "out").iterdir()}


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("accident", "outcome"),
    [
        (full_disk, "No space left"),
        (lambda: signal.default_int_handler(signal.SIGINT, None), "130"),
        (lambda: signal.raise_signal(signal.SIGTERM), "143"),
        pytest.param(
            lambda: signal.raise_signal(signal.SIGHUP),
            "129",
            marks=pytest.mark.skipif(signal.getsignal(signal.SIGHUP) != signal.SIG_DFL, reason="under nohup"),
        ),
    ],
)
def test_an_accident_harms_neither_the_input_nor_an_earlier_output(tmp_path, monkeypatch, accident, outcome):
    source(tmp_path)
    quantize(tmp_path)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    command = ["quantize", tmp_path / "in", tmp_path / "out", "--config", "w8a16"]
    assert "--overwrite" in failure(*command)
    assert "holds the input" in failure("quantize", tmp_path / "in", tmp_path, "--overwrite")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: accident())
        assert outcome in str(failure(*command, "--overwrite"))
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before
    _, model = quantize(tmp_path, "w8a16", overwrite=True)
    assert model.get_submodule(FIRST).scheme.name == "w8a16" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("keywords", [{}, CALIBRATED], ids=["rounded", "calibrated"])
def test_a_nan_weight_is_refused_by_name(tmp_path, keywords):
    source(tmp_path)
    folder = Folder(tmp_path / "in")
    folder.tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    folder.write()
    with pytest.raises(ValueError, match=r"model.safetensors: model.layers.1.mlp.up_proj.weight holds NaN"):
        quantize(tmp_path, **keywords)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_folder_that_is_no_output_is_not_overwritten(tmp_path):
    source(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text('{"quantization_config": null}')
    assert "not a quantized checkpoint" in failure("quantize", tmp_path / "in", tmp_path / "out", "--overwrite")


def test_companions_are_copied_before_the_work_and_other_weights_are_not(tmp_path, monkeypatch):
    source(tmp_path)
    for name in ("rust_model.ot", "64.tflite", "tokenizer.model"):
        (tmp_path / "in" / name).touch()
    quantize(tmp_path)
    before, after = ({path.name for path in (tmp_path / name).iterdir()} for name in ("in", "out"))
    assert before - after == {"rust_model.ot", "64.tflite"}
    monkeypatch.setattr(shutil, "copyfile", lambda *_: full_disk())
    monkeypatch.setattr("qlinear.offline.quantize.round_layer", lambda *_: pytest.fail("the work has begun"))
    assert "No space left" in failure("quantize", tmp_path / "in", tmp_path / "again")


def test_skip_may_be_given_twice(tmp_path):
    source(tmp_path)
    main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--skip", "layers.0", "--skip", "self_attn"])
    expected = {f"model.layers.1.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert quantized_layers(qlinear.from_pretrained(tmp_path / "out")).keys() == expected


def test_a_float64_checkpoint(tmp_path):
    float_model().double().save_pretrained(tmp_path / "in")
    summary, model = quantize(tmp_path)
    weight = Folder(tmp_path / "in").tensors[f"{FIRST}.weight"]
    assert summary.layers[FIRST].weight_error == pytest.approx(
        distance(model.get_submodule(FIRST).dequantize(), weight)
    )


def test_a_layer_with_a_single_scale(tmp_path):
    name, text = "model.layers.0.mlp.shared_expert_gate", 'scheme = "w4a16"\n[[layers]]\nmatch = "shared_expert_gate"'
    expected = qlinear.QuantLinear.from_float(source(tmp_path, "qwen2_moe").get_submodule(name), "w4a16")
    _, model = quantize(tmp_path, config_file(tmp_path, text))
    assert torch.equal(model.get_submodule(name).dequantize(), expected.dequantize())


def test_config_files_as_people_save_them(tmp_path):
    (tmp_path / "wide.toml").write_text('scheme = "w8a16"\n', encoding="utf-16", newline="\r\n")
    assert load_rules(tmp_path / "wide.toml") == load_rules("w8a16")
    with pytest.raises(ValueError, match="'skip' is given 2 times"):
        load_rules(config_file(tmp_path, '{"scheme": "w4a16", "skip": "a", "skip": "b"}', "config.json"))


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    source(tmp_path)
    config_file(tmp_path, 'scheme = "w8a16"')
    (tmp_path / "text.txt").write_text(TEXT[0])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "in")
    qlinear.quantize_checkpoint("~/in", "~/out", "~/config.toml", **CALIBRATED | {"calibration": "~/text.txt"})
    assert qlinear.from_pretrained(tmp_path / "out").get_submodule(FIRST).scheme.name == "w8a16"


def plan_of(path, text, **keywords):
    return qlinear.quantize_checkpoint(path / "in", path / "out", config_file(path, text), dry_run=True, **keywords)


def test_a_broad_rule_leaves_routers_and_the_head_float(tmp_path):
    source(tmp_path, "qwen2_moe")
    usual = plan_of(tmp_path, 'scheme = "w8a16"').layers
    text = 'scheme = "w4a16"\n[[layers]]\nmatch = ["mlp", "*"]\nscheme = "w8a16"\n'
    assert plan_of(tmp_path, text).layers == usual
    named = plan_of(tmp_path, text + '[[layers]]\nmatch = "lm_head"').layers
    assert named.keys() - usual.keys() == {"lm_head"} and named["lm_head"].target.scheme.name == "w4a16"


def test_patterns_that_change_nothing_are_reported(tmp_path):
    source(tmp_path, intermediate_size=256)
    text = 'scheme = "w4a16"\n[[layers]]\nmatch = ["mlp", "embed_tokens"]\n[[layers]]\nmatch = ["up_proj", "q_proj"]'
    (line,) = plan_of(tmp_path, text).notices.lines()
    assert "change nothing" in line and line.endswith(": embed_tokens, up_proj")


def test_the_plan_says_that_the_head_is_not_calibrated(tmp_path):
    source(tmp_path)
    plan = plan_of(tmp_path, 'scheme = "fp8-tensor"\n[[layers]]\nmatch = "lm_head"', **CALIBRATED)
    assert "these are rounded, with no static scale: lm_head" in str(plan) and not plan.layers["lm_head"].target.static


@pytest.mark.parametrize(
    ("kind", "text", "obstacle"),
    [
        ("mixtral", 'scheme = "w4a16"', "it stacks a block's experts"),  # only down_proj falls back to groups of 64
        ("mixtral", 'scheme = "fp8-channel"\nskip = "experts.1"', "it stacks a block's experts"),
        ("mixtral", 'scheme = "w4a16"\ngroup_size = 64', None),
        ("gpt2", 'scheme = "fp8-channel"', "it transposes"),
        ("gpt2", 'scheme = "w4a16"', None),
        ("llama", 'scheme = "w8a8-int8"\ngroup_size = 128', "its W8A8 needs"),
        ("llama", 'scheme = "w4a8-int8"\nsymmetric = false', "no zero points"),
        ("llama", 'scheme = "w4a8-int8"\nstatic_activations = true', "static activation scales only"),
        ("llama", 'scheme = "fp8-channel"\n[[layers]]\nmatch = "q_proj"\nstatic_activations = true', "it fuses"),
        ("llama", 'scheme = "w8a8-int8"\nstatic_activations = true', None),
        ("mixtral", 'scheme = "w8a8-int8"\nstatic_activations = true', "experts take no static"),
        ("mixtral", 'scheme = "w8a8-int8"', None),
        ("mixtral", 'scheme = "w4a8-int8"\ngroup_size = 64', "only on CPUs"),
        (
            "mixtral",
            'scheme = "w4a8-int8"\ngroup_size = 64\n[[layers]]\nmatch = "experts"\nscheme = "w4a16"\ngroup_size = 64',
            None,
        ),
    ],
)
def test_obstacles_to_serving(tmp_path, kind, text, obstacle):
    source(tmp_path, kind)
    lines = plan_of(tmp_path, text, **CALIBRATED).vllm.lines()
    assert [obstacle in line for line in lines] == [True] if obstacle else not lines


@pytest.mark.parametrize(("head_dim", "ragged"), [(64, True), (128, False)])
def test_fp8_blocks_that_would_straddle_fused_parts_are_an_obstacle(tmp_path, head_dim, ragged):
    source(tmp_path, head_dim=head_dim, num_attention_heads=2, num_key_value_heads=1, intermediate_size=256)
    lines = plan_of(tmp_path, 'scheme = "fp8-block"').vllm.lines()
    assert ["it fuses these" in line and "k_proj" in line for line in lines] == [True] * ragged
    assert not plan_of(tmp_path, 'scheme = "fp8-block"\n[[layers]]\nmatch = "self_attn"\nscheme = "fp8-channel"').vllm


@pytest.mark.parametrize(
    ("kind", "scheme", "pattern", "obstacle"),
    [
        ("JambaForCausalLM", "fp8-channel", "mamba", "Mamba-1 mixer"),
        ("GlmMoeDsaForCausalLM", "fp8-channel", "indexer", "the indexer's wk"),
        ("Qwen3_5ForCausalLM", "fp8-block", "in_proj_[ab]", "it fuses these with the next"),
    ],
)
def test_layers_that_vllm_needs_float_stay_so_unless_named(tmp_path, kind, scheme, pattern, obstacle):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    assert not plan_of(tmp_path, f'scheme = "{scheme}"').vllm
    (line,) = plan_of(tmp_path, f'scheme = "{scheme}"\n[[layers]]\nmatch = "{pattern}"').vllm.lines()
    assert obstacle in line


def test_an_expert_that_no_token_reached_is_no_obstacle_to_serving(tmp_path):
    source(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=1)
    summary, model = quantize(tmp_path, "fp8-tensor", calibration=["t5 t6 " * 20], samples=1, seq_len=40)
    assert "it stacks a block's experts" not in str(summary)
    for name, layer in quantized_layers(model).items():
        assert summary.layers[name].target.static and layer.input_range is not None


def test_a_router_within_a_module_of_its_own_stays_float(tmp_path):
    with mock.patch.dict(CONFIGS, hunyuan_v1_moe=CONFIGS["qwen3_moe"] | {"moe_topk": 2}):
        source(tmp_path, "hunyuan_v1_moe")
    on_the_fly = qlinear.from_pretrained(tmp_path / "in", "w8a16")
    for model in (on_the_fly, quantize(tmp_path, "w8a16")[1]):
        assert type(model.get_submodule("model.layers.0.mlp.gate.wg")) is torch.nn.Linear and quantized_layers(model)


@pytest.mark.parametrize(
    ("kind", "tail", "damage", "cause"),
    [
        ("qwen2", "q_proj.bias", lambda bias: bias * torch.nan, "q_proj.bias holds NaN"),
        ("mixtral", "w2.weight", lambda weight: weight.T, r"w2.weight is F32 \[192, 128\]"),
    ],
)
def test_a_source_that_would_give_an_unloadable_folder_is_refused(tmp_path, kind, tail, damage, cause):
    source(tmp_path, kind)
    folder = Folder(tmp_path / "in")
    folder.tensors |= {name: damage(tensor) for name, tensor in folder.tensors.items() if name.endswith(tail)}
    with pytest.raises(ValueError, match=cause):
        qlinear.quantize_checkpoint(folder.write(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"])
def test_no_float_tensor_may_hold_nan_or_infinity(tmp_path, name, value, capsys):
    source(tmp_path)
    quantize(tmp_path)
    for folder in (Folder(tmp_path / "in"), Folder(tmp_path / "out")):
        folder.tensors[name].view(-1)[5] = value
        folder.write()
    assert f"{name} holds NaN or infinity" in failure("quantize", tmp_path / "in", tmp_path / "new")
    assert f"{name} holds NaN or infinity" in failure("pack", tmp_path / "out", tmp_path / "new")
    assert failure("inspect", tmp_path / "out") == 1 and f"{name} holds NaN" in capsys.readouterr().out


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_calibration_finds_a_processors_chat_template(tmp_path, file):
    add_tokenizer(tmp_path)
    (tmp_path / file).write_text('{"chat_template": "t7 {{ messages[0].content }}"}')
    chat = [{"role": "user", "content": "t8"}]
    assert load_tokenizer(str(tmp_path)).apply_chat_template(chat, tokenize=False) == "t7 t8"


def test_a_weight_too_large_to_load_is_not_written(tmp_path):
    model = float_model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 3e38
    model.save_pretrained(tmp_path / "float")
    with pytest.raises(ValueError, match=r"the limit is 2\*\*124"):
        qlinear.quantize_checkpoint(tmp_path / "float", tmp_path / "out")
    assert not (tmp_path / "out").exists()
