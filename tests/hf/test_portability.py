"""Plain transformers reads whatever we write as the same model, or raises as we said it would."""

import copy
import json
import warnings

import pytest
import torch
import transformers

import qlinear
from architectures import CLASSES, run, tiny_model
from qlinear.cli import main
from tiny_checkpoints import FIRST, Folder, as_gptq, distance, float_model, gptq_config, logits

pytest.importorskip("compressed_tensors")

WITH_EXPERTS = [
    *("Qwen3MoeForCausalLM", "MixtralForCausalLM", "DeepseekV3ForCausalLM", "NemotronHForCausalLM"),
    *("GptOssForCausalLM", "GraniteMoeForCausalLM", "Gemma4ForCausalLM", "Llama4ForCausalLM"),
]


def by_command(path, scheme, skip):
    qlinear.quantize_checkpoint(path / "in", path / "out", scheme, skip=skip)


def by_saving(path, scheme, skip):
    qlinear.from_pretrained(path / "in", scheme, skip=skip).save_pretrained(path / "out")


def by_packing(path, scheme, skip):
    qlinear.from_pretrained(path / "in", scheme, skip=skip).save_pretrained(path / "saved")
    main(["pack", str(path / "saved"), str(path / "packed"), "--device", "cpu"])
    main(["pack", str(path / "packed"), str(path / "out"), "--to", "compressed-tensors", "--device", "cpu"])


def outcome(model, path, write, scheme="w4a16", skip=()):
    model.save_pretrained(path / "in")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        write(path, scheme, skip)
    expected = run(qlinear.from_pretrained(path / "out", dtype=torch.float32))
    try:
        plain, info = type(model).from_pretrained(path / "out", dtype=torch.float32, output_loading_info=True)
        found = run(torch.nn.Module.float(plain))  # transformers 5.17 does not cast the tensors that it renames
    except Exception:
        assert any("qlinear: plain transformers" in str(one.message) for one in caught)
        return "raises"
    # It rounds the weights of experts to bf16, which may send a token to another, and does not quantize their inputs.
    by_token = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert not info["missing_keys"] and by_token.median() < (0.01 if "16" in scheme else 0.09)
    return "same"


def built(name):
    if (model := tiny_model(name)) is None:
        pytest.skip("it does not run at a tiny size")
    return model


@pytest.mark.parametrize("name", CLASSES)
def test_every_architecture(tmp_path, name):
    model = built(name)
    model.save_pretrained(tmp_path / "in")
    if distance(run(type(model).from_pretrained(tmp_path / "in").float()), run(copy.deepcopy(model).float())) > 0.02:
        pytest.skip("transformers does not reload its own float model")
    outcome(model, tmp_path, (by_command, by_saving)[CLASSES.index(name) % 2])


@pytest.mark.parametrize("write", [by_command, by_saving, by_packing])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_float_experts_give_the_same_model(tmp_path, name, write):
    assert outcome(tiny_model(name), tmp_path, write, skip="experts") == "same"
    ignored = Folder(tmp_path / "out").settings["ignore"]
    assert any(name.endswith("experts.3.down_proj") for name in ignored)


@pytest.mark.parametrize("write", [by_command, by_saving])
@pytest.mark.parametrize(
    ("scheme", "skip", "expected"),
    [
        ("w4a16", "layers.1", "same"),
        ("w8a16", "layers.0.mlp.experts", "same"),
        ("w4a8-int8", (), "same"),
        ("fp8-channel", "layers.1", "same"),
        ("fp8-tensor", (), "same"),
        ("w4a16", "experts.1", "raises"),
        ("w4a16", "down_proj", "raises"),
        ("w4a16-asym", (), "raises"),
        ("w8a8-int8", (), "raises"),
        ("fp8-block", (), "raises"),
    ],
)
@pytest.mark.parametrize("name", WITH_EXPERTS[:2])
def test_experts_in_every_scheme(tmp_path, name, write, scheme, skip, expected):
    assert outcome(tiny_model(name), tmp_path, write, scheme, skip) == expected


@pytest.mark.parametrize(("layers", "expected"), [("self_attn", "same"), ("layers.0.mlp.experts", "raises")])
def test_several_schemes(tmp_path, layers, expected):
    (tmp_path / "16.toml").write_text(f'scheme = "w4a16"\n[[layers]]\nmatch = "{layers}"\nscheme = "w8a16"')
    assert outcome(tiny_model("Qwen3MoeForCausalLM"), tmp_path, by_command, str(tmp_path / "16.toml")) == expected


def test_the_error_names_the_remedy(tmp_path):
    assert outcome(tiny_model("GPT2LMHeadModel"), tmp_path, by_saving) == "raises"
    with pytest.raises(ValueError, match=r"qlinear\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp", "by hand"])
def test_a_partly_quantized_model(tmp_path, part):
    model = float_model()
    if part == "by hand":
        model.set_submodule(FIRST, qlinear.QuantLinear.from_float(model.get_submodule(FIRST)))
    else:
        qlinear.quantize_model(model.get_submodule(part), group_size=64)
    model.save_pretrained(tmp_path)
    for load in (qlinear.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        assert distance(logits(load(tmp_path)), logits(model)) < 1e-5


@pytest.mark.parametrize("write", [by_command, by_saving])
@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        *(("Qwen3_5ForConditionalGeneration", other) for other in ("AutoModel", "AutoModelForCausalLM")),
        ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
        ("Qwen3ForCausalLM", "AutoModelForSequenceClassification"),
        ("BertForMaskedLM", "BertModel"),
    ],
)
def test_other_classes_lack_only_what_they_lack_in_the_float_model(tmp_path, saved, loaded, write):
    tiny_model(saved).save_pretrained(tmp_path / "in")
    write(tmp_path, "w4a16", "layers.1.mlp" if "Qwen" in saved else "layer.1")
    load = getattr(transformers, loaded).from_pretrained
    before, after = (load(tmp_path / name, output_loading_info=True)[1]["missing_keys"] for name in ("in", "out"))
    assert after == before


def test_ragged_fp8_blocks(tmp_path):
    assert outcome(tiny_model("LlamaForCausalLM", intermediate_size=192), tmp_path, by_command, "fp8-block") == "raises"


def test_a_class_with_arguments_of_its_own(tmp_path):
    class Own(transformers.LlamaForCausalLM):
        def __init__(self, config, argument):
            super().__init__(config)

    qlinear.quantize_model(model := Own(float_model().config, 1).eval(), group_size=64)
    model.save_pretrained(tmp_path)
    assert distance(logits(Own.from_pretrained(tmp_path, 1)), logits(model)) < 1e-5


@pytest.mark.parametrize("whole", [True, False])
def test_gptq_files_that_optimum_would_misread_raise(tmp_path, whole, capsys):
    chosen = {} if whole else {"chosen": lambda name: "self_attn" in name}
    Folder.quantized(tmp_path / "in", gptq_config(), as_gptq, **chosen)
    main(["pack", str(tmp_path / "in"), str(tmp_path / "out"), "--to", "gptq", "--device", "cpu"])
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert ("plain transformers" in capsys.readouterr().err) != whole
    if whole:
        assert transformers.GPTQConfig.from_dict(settings).bits == 4
    else:
        with pytest.raises(ValueError, match=r"qlinear\.from_pretrained"):
            transformers.GPTQConfig.from_dict(settings)
