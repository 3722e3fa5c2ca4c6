"""Quantizing to FP4, and what other loaders make of the result."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qlinear
from helpers import E2M1, FP4_SCHEMES
from qlinear.number_types import Number
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import load_scheme
from tiny_checkpoints import add_tokenizer, assert_same_layers, bits_in, distance, float_model, logits, quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore:qlinear")
TEXT = [" ".join(f"t{(index * step) % 90 + 3}" for index in range(200)) for step in (1, 7, 11)]
both_schemes = pytest.mark.parametrize("scheme", FP4_SCHEMES)


def saved(model, path):
    model.save_pretrained(path)
    add_tokenizer(path)
    return path


def test_the_nearest_code_is_chosen_and_ties_go_to_the_even_one():
    values, table = torch.arange(-8 * 16, 8 * 16) / 16, torch.tensor(E2M1)
    codes = Number.NVFP4.codes_of(Number.NVFP4.nearest(values.clone())).long()
    gaps = (values[:, None] - table).abs()
    assert torch.equal((values - table[codes]).abs(), gaps.amin(1))
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    assert Number.NVFP4.nearest(ties).tolist() == [0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize(("scheme", "most"), [("mxfp4", 0.113), ("nvfp4", 0.083)])
@pytest.mark.parametrize("size", [1e-20, 0.02, 1e20])
def test_the_error_of_normal_weights_at_any_magnitude(device, scheme, most, size):
    """With the largest weight on the largest code, nvfp4 has 0.095."""
    weight = torch.randn(256, 1000, device=device) * size
    weight[3], weight[5, :64] = 0, 0
    found = quantize_weight(weight, load_scheme(scheme)).dequantize()
    assert distance(found.double(), weight.double()) < most and not found[3].any()


@both_schemes
def test_weights_that_are_fp4_already_stay_as_they_are(scheme):
    once = quantize_weight(torch.randn(64, 256), load_scheme(scheme)).dequantize()
    assert torch.equal(quantize_weight(once, load_scheme(scheme)).dequantize(), once)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_fused_layers_share_a_global_scale_however_they_are_quantized(tmp_path, kind):
    model = float_model(kind)
    for name, weight in model.named_parameters():
        if "k_proj" in name or ".up_proj" in name:
            weight.data *= 9
        elif "gate_up_proj" in name:
            weight.data[:, :5] *= 9
    source = saved(model, tmp_path / "float")
    qlinear.quantize_checkpoint(source, tmp_path / "rounded", "nvfp4")
    qlinear.quantize_checkpoint(source, tmp_path / "calibrated", "nvfp4", calibration=TEXT, samples=3, seq_len=64)
    qlinear.from_pretrained(source, "nvfp4").save_pretrained(tmp_path / "loaded")
    qlinear.quantize_model(model, "nvfp4")
    model.save_pretrained(tmp_path / "in place")
    assert bits_in(tmp_path / "rounded") == bits_in(tmp_path / "loaded") == bits_in(tmp_path / "in place")
    for folder in ("rounded", "calibrated"):
        tensors, compared = load_file(tmp_path / folder / "model.safetensors"), 0
        for name, scale in tensors.items():
            for part, first in (("k_proj", "q_proj"), ("v_proj", "q_proj"), ("up_proj", "gate_proj"), ("w3", "w1")):
                if name.endswith(f"{part}.weight_global_scale"):
                    assert scale == tensors[name.replace(part, first)], name
                    compared += 1
        assert compared >= 6


@both_schemes
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_plain_transformers_reads_the_same_model_or_raises(tmp_path, scheme, kind):
    pytest.importorskip("compressed_tensors")
    summary = qlinear.quantize_checkpoint(
        saved(float_model(kind).bfloat16(), tmp_path / "float"), tmp_path / "out", scheme
    )
    assert not summary.vllm
    if (scheme, kind) == ("nvfp4", "qwen3_moe"):
        assert "plain transformers cannot read experts in NVFP4" in str(summary)
        with pytest.raises(ValueError, match="load this with qlinear"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    else:
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        found, expected = logits(plain), logits(qlinear.from_pretrained(tmp_path / "out"))
        assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.025  # a token may change experts


@pytest.mark.parametrize("calibration", [None, TEXT])
def test_gpt_oss_with_only_its_experts_quantized_gets_its_own_format(tmp_path, calibration):
    source = saved(model := float_model("gpt_oss").bfloat16(), tmp_path / "float")
    options = {"calibration": calibration, "samples": 3, "seq_len": 64}
    summary = qlinear.quantize_checkpoint(source, tmp_path / "out", "mxfp4", skip=["layers.1"], **options)
    settings = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "mxfp4" and "model.layers.1.mlp.experts" in settings["modules_to_not_convert"]
    ours, config = qlinear.from_pretrained(tmp_path / "out"), transformers.Mxfp4Config(dequantize=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=config)
    stacks, experts = plain.model.layers[0].mlp.experts, ours.model.layers[0].mlp.experts.layers()
    assert not summary.vllm and torch.equal(stacks.gate_up_proj[2, :, 1::2].T, experts["2.up_proj"].weight)
    assert torch.equal(stacks.down_proj[3].T, experts["3.down_proj"].weight)
    assert torch.equal(stacks.gate_up_proj_bias[1, ::2], experts["1.gate_proj"].bias)
    assert torch.equal(plain.model.layers[1].mlp.experts.down_proj, model.model.layers[1].mlp.experts.down_proj)
    if calibration is None:
        qlinear.quantize_model(model, "mxfp4", skip=["layers.1"])
        assert_same_layers(ours, model)
        assert "only in its own format" in str(
            qlinear.quantize_checkpoint(source, tmp_path / "all", "mxfp4", include=["self_attn"], dry_run=True)
        )


def test_a_layer_that_the_groups_do_not_divide_stays_float_in_files(tmp_path):
    source = saved(float_model(intermediate_size=80), tmp_path / "float")
    summary = qlinear.quantize_checkpoint(source, tmp_path / "out", "mxfp4")
    assert "need K to be a multiple of 32" in str(summary)
    assert {
        name.rpartition(".")[2]
        for name in summary.layers.keys() ^ quantized_layers(qlinear.from_pretrained(source, "mxfp4")).keys()
    } == {"down_proj"}
