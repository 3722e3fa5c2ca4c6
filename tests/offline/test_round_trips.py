"""From a quantized checkpoint or model to floats, and to another scheme."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qlinear
from architectures import run, tiny_model
from qlinear.cli import main
from qlinear.hf.placeholder import Placeholder
from tiny_checkpoints import (
    CONFIGS,
    TOKENS,
    Folder,
    add_tokenizer,
    as_gptq,
    as_unpacked,
    assert_same_layers,
    distance,
    failure,
    float_model,
    gptq_config,
    is_projection,
    logits,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings("ignore:qlinear")

TEXT = [" ".join(f"t{token}" for token in torch.randint(3, 96, (512,), generator=torch.Generator().manual_seed(0)))]
CALIBRATED = {"calibration": TEXT, "samples": 8, "seq_len": 32, "device": "cpu"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def to_floats(source, out, *flags):
    main(["pack", str(source), str(out), "--to", "float", "--device", "cpu", *flags])
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values()) and "quantization_config" not in (out / "config.json").read_text()
    return model


def fp8_folder(path, kind="llama"):
    def store(codes):
        return as_unpacked(codes, "weight_scale_inv")

    folder = Folder.quantized(path, FP8, store, kind, fp8=True, group=128, rows=128)
    add_tokenizer(path)
    return folder


@pytest.mark.parametrize("kind", CONFIGS)
def test_both_ways_give_the_float_model_of_the_same_weights(tmp_path, kind):
    folder = Folder.quantized(tmp_path / "in", gptq_config(sym=False), as_gptq, kind, zeros=True, act_order=True)
    model = qlinear.from_pretrained(folder.path)
    assert model.dequantize() is model and not hasattr(model, "hf_quantizer")
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for found in (model, saved, to_floats(folder.path, tmp_path / "out")):
        torch.testing.assert_close(found.state_dict(), folder.twin.state_dict(), rtol=0, atol=0)
        assert distance(logits(found), logits(folder.twin)) < 1e-6


@pytest.mark.parametrize("name", ["BartForConditionalGeneration", "Llama4ForCausalLM", "GraniteMoeForCausalLM"])
def test_a_model_that_was_quantized_in_memory_comes_back_and_can_go_again(name):
    model = tiny_model(name)
    classes = [type(one) for one in model.modules()]
    qlinear.quantize_model(model, "w8a16")
    expected, count = run(model.float()), len(quantized_layers(model))
    assert [type(one) for one in model.dequantize().modules()] == classes and distance(run(model), expected) < 1e-4
    assert len(qlinear.quantize_model(model, "w4a16").converted) == count


def test_dequantize_takes_a_type_and_keeps_offloading(tmp_path):
    folder = Folder.quantized(tmp_path / "in", gptq_config(), as_gptq, "mixtral")
    halved = qlinear.from_pretrained(folder.path).dequantize(torch.bfloat16)
    assert {one.dtype for one in halved.parameters()} == {torch.bfloat16}
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    offloaded = qlinear.from_pretrained(folder.path, device_map=places, offload_folder=tmp_path / "offload")
    assert distance(logits(offloaded.dequantize()), logits(folder.twin)) < 1e-5
    assert not quantized_layers(offloaded) and not any(isinstance(one, Placeholder) for one in offloaded.modules())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "DeepseekV3ForCausalLM"])
def test_dequantize_leaves_float32_what_loading_would(tmp_path, name, stored):
    (model := tiny_model(name)).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    found = qlinear.from_pretrained(tmp_path, "w8a16", dtype=stored).dequantize(torch.bfloat16)
    types = [{key: one.dtype for key, one in (*m.named_parameters(), *m.named_buffers())} for m in (found, loaded)]
    assert types[0] == types[1] and torch.equal(found.model.rotary_emb.inv_freq, loaded.model.rotary_emb.inv_freq)


def test_a_quantized_head_stays_apart_from_the_embedding(tmp_path):
    folder = Folder.quantized(
        tmp_path / "in", gptq_config(lm_head=True), as_gptq, chosen=lambda name: is_projection(name) or "head" in name
    )
    folder.config["tie_word_embeddings"] = True
    assert distance(logits(to_floats(folder.write(), tmp_path / "out")), logits(folder.twin)) < 1e-6


def test_floats_take_no_scheme(tmp_path):
    source = fp8_folder(tmp_path / "in").path
    assert "no scheme" in failure("pack", source, tmp_path / "out", "--to", "float", "--scheme", "fp8-channel")


@pytest.mark.parametrize("options", [{"device": "cpu"}, CALIBRATED])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_quantized_source_counts_as_its_floats(tmp_path, kind, options):
    folder = fp8_folder(tmp_path / "in", kind)
    to_floats(folder.path, tmp_path / "floats")
    with pytest.warns(UserWarning, match=r"quantized already \(FP8\), so its error adds"):
        summary = qlinear.quantize_checkpoint(folder.path, tmp_path / "direct", skip=["0.mlp"], **options)
    qlinear.quantize_checkpoint(tmp_path / "floats", tmp_path / "by floats", skip=["0.mlp"], **options)
    direct, by_floats = (qlinear.from_pretrained(tmp_path / name) for name in ("direct", "by floats"))
    assert_same_layers(direct, by_floats)
    assert torch.equal(logits(direct), logits(by_floats))
    assert summary.bytes_before == sum(one.nbytes for one in folder.tensors.values())


def test_gpt_oss_goes_from_its_own_format_to_another(tmp_path):
    float_model("gpt_oss").save_pretrained(tmp_path / "float")
    qlinear.quantize_checkpoint(tmp_path / "float", tmp_path / "own", "mxfp4", device="cpu")
    shutil.rmtree(tmp_path / "float")
    qlinear.quantize_checkpoint(tmp_path / "own", tmp_path / "out", "w8a16", device="cpu")
    own, out = (logits(qlinear.from_pretrained(tmp_path / name)) for name in ("own", "out"))
    assert distance(out, own) < 0.02


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "mixtral"])
def test_kv_scales_cover_the_rotated_keys_and_the_values(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("qlinear.offline.quantize._windows", lambda *_: TOKENS)
    (model := float_model(kind)).save_pretrained(tmp_path / "in")
    qlinear.quantize_checkpoint(tmp_path / "in", tmp_path / "out", "w8a16", kv_cache="fp8", **CALIBRATED)
    tensors, cache = load_file(tmp_path / "out" / "model.safetensors"), model(TOKENS).past_key_values
    for index, layer in enumerate(cache.layers):
        for role, seen in (("k", layer.keys), ("v", layer.values)):
            scale = tensors[f"model.layers.{index}.self_attn.{role}_scale"]
            torch.testing.assert_close(scale, seen.abs().max()[None] * 2 / 448)
    scheme = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert scheme == {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}

    qlinear.quantize_checkpoint(tmp_path / "out", tmp_path / "again", "w4a16", device="cpu")
    kept = {
        name for name in load_file(tmp_path / "again" / "model.safetensors") if name[-8:] in (".k_scale", ".v_scale")
    }
    assert len(kept) == 4 and "kv_cache_scheme" in (tmp_path / "again" / "config.json").read_text()
    to_floats(tmp_path / "out", tmp_path / "floats")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("LlamaForCausalLM", {}, "need calibration text"),
        ("BloomForCausalLM", CALIBRATED, "cannot be watched"),
        ("DeepseekV3ForCausalLM", CALIBRATED, "caches latents"),
    ],
)
def test_kv_scales_that_cannot_be_found_are_refused_at_once(tmp_path, name, options, cause):
    tiny_model(name).save_pretrained(tmp_path / "in")
    with pytest.raises(ValueError, match=cause):
        qlinear.quantize_checkpoint(tmp_path / "in", tmp_path / "out", kv_cache="fp8", **options)
