"""Every architecture with routed experts, and every way that their files hold them."""

import copy
import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import qlinear
from architectures import CLASSES, run, tiny_model
from qlinear import QuantExperts
from qlinear.cli import main
from qlinear.kernels.experts import Gate
from qlinear.models.experts import replace_experts
from qlinear.models.stacks import is_stacked_experts
from tiny_checkpoints import TOKENS, Folder, assert_same_layers, distance, float_model, logits, quantized_layers

VERSION_1 = Path(__file__).parents[1] / "data" / "packed-v1-experts"
SPARSE, ROPE = {"mlp_layer_types": ["dense", "sparse"]}, {"rope_type": "default", "rope_theta": 1e4}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}


def sections(*sizes, **more):
    return {"rope_parameters": ROPE | {"mrope_section": list(sizes)} | more}


# What these need beyond the usual sizes.
CHANGES = {
    "BailingHybridForCausalLM": {"num_expert_group": 1, "layer_group_size": 2},
    "DeepseekOcr2ForConditionalGeneration": {"text_config": SPARSE | {"n_group": 1, "topk_group": 1}},
    "Ernie4_5_VLMoeForConditionalGeneration": {"text_config": sections(6, 6, 4) | {"moe_intermediate_size": [128, 64]}},
    "Glm4vMoeForConditionalGeneration": {"text_config": sections(2, 3, 3, partial_rotary_factor=0.5)},
    "HYV4VLForConditionalGeneration": {"text_config": sections(2, 3, 3)},
    "Kolibri1_1ForCausalLM": {
        "index_num_heads": 1,
        "index_layers": [1],
        "layer_types": ["sliding_attention", "indexed_attention"],
        "kv_source_layers": [0, 1],
        "mlp_only_layers": [0],
    },
    "MuseSparkForConditionalGeneration": {"projector_hidden_size": 128},
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "MiMoV2FlashForCausalLM": {"num_key_value_heads": 2},
    "Mistral4ForCausalLM": {"head_dim": 32},
    "Qwen4ExpForCausalLM": INDEXER | {"indexer_compress_ratio": 4, "ngram_vocab_size_base": 128},
    "Step3p7ForConditionalGeneration": {"text_config": SPARSE | {"sliding_window": 8}},
    "NemotronHForCausalLM": {"mamba_num_heads": 8, "mamba_head_dim": 32},
    "Dots3NoteForCausalLM": {
        "swa_q_lora_rank": 64,
        "swa_kv_lora_rank": 64,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
    },
    "FlintForCausalLM": {"mlp_only_layers": [0]},
    "ZayaForCausalLM": {"num_experts_per_tok": 1},
}


def has_experts(name):
    module = sys.modules.get(getattr(getattr(transformers, name, None), "__module__", None))
    return name.startswith("Llama4") or (
        module is not None and "@use_experts_implementation" in inspect.getsource(module)
    )


def blocks_of(model):
    return [module for module in model.modules() if isinstance(module, QuantExperts)]


def usual_error(found, expected):
    """The median over tokens, since rounding may send a few to another expert."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@pytest.mark.parametrize("name", [*filter(has_experts, CLASSES)])
def test_every_architecture(tmp_path, monkeypatch, name):
    model = tiny_model(name, **CHANGES.get(name, {}))
    stacks = [key for key, module in model.named_modules() if is_stacked_experts(module)] if model else []
    if not stacks:
        pytest.skip("it does not run with experts at a tiny size")
    expected, twin = run(model.float()), copy.deepcopy(model)
    for stack in stacks:
        replace_experts(twin, stack)
    assert distance(run(twin), expected) < 1e-4  # the same arithmetic, before anything is rounded

    monkeypatch.setattr("qlinear.offline.quantize._windows", lambda *_: torch.randint(3, 100, (32, 64)))
    one, other = (True, False) if CLASSES.index(name) % 2 else (False, True)  # experts singly, or stacked
    model.save_pretrained(tmp_path / "one", save_original_format=one)
    model.save_pretrained(tmp_path / "other", save_original_format=other)
    loaded = qlinear.from_pretrained(tmp_path / "one", "w8a16")
    loaded.save_pretrained(tmp_path / "saved")
    assert_same_layers(reloaded := qlinear.from_pretrained(tmp_path / "saved"), loaded)
    options = {"calibration": ["text"], "effort": "default" if CLASSES.index(name) % 3 else "best", "device": "cpu"}
    qlinear.quantize_checkpoint(tmp_path / "other", tmp_path / "out", "w8a16", **options)
    calibrated = qlinear.from_pretrained(tmp_path / "out")
    for quantized in (reloaded, calibrated):
        assert len(blocks_of(quantized)) == len(stacks) and all(all(one.projections()) for one in blocks_of(quantized))
    for key, layer in quantized_layers(reloaded).items():
        weight = twin.get_submodule(key).weight
        assert (layer.dequantize() - weight).norm() <= 0.01 * weight.norm(), key
        weight.data = layer.dequantize()
    assert usual_error(run(reloaded), run(twin)) < 1e-4
    assert usual_error(run(calibrated), expected) < 2 * usual_error(run(reloaded), expected)

    main(["pack", str(tmp_path / "saved"), str(tmp_path / "floats"), "--to", "float", "--device", "cpu"])
    plain, info = type(model).from_pretrained(tmp_path / "floats", output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert [type(one) for one in reloaded.dequantize().modules()] == [type(one) for one in plain.modules()]
    assert usual_error(run(plain), run(twin)) < 1e-4 and usual_error(run(reloaded), run(twin)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "gate"),
    [
        ("MixtralForCausalLM", {}, Gate()),
        ("MixtralForCausalLM", {"hidden_act": "gelu"}, Gate("gelu")),
        ("MixtralForCausalLM", {"hidden_act": "mish"}, None),
        ("Gemma4ForCausalLM", {}, Gate("gelu_tanh")),
        ("GptOssForCausalLM", {}, Gate(limit=7, alpha=1.702, offset=1)),
        ("NemotronHForCausalLM", {}, Gate("relu2")),
        ("Llama4ForCausalLM", {}, Gate()),
    ],
)
@pytest.mark.filterwarnings("ignore:qlinear.*FP8 activations need")
def test_a_gate_runs_in_the_kernels_if_one_of_theirs_is_the_same(device, name, changes, gate):
    model = tiny_model(name, **changes)
    for key, parameter in model.named_parameters():
        parameter.data *= 20 if ".experts." in key and "down" not in key else 1  # so that gates differ, and clamp
    expected = run(copy.deepcopy(model).float())
    qlinear.quantize_model(model.to(device), "w8a16")
    assert {one.recipe.gate if isinstance(one.recipe.gate, Gate) else None for one in blocks_of(model)} == {gate}
    assert usual_error(logits(model), expected) < 0.04


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("skip", [(), ("layers.0.mlp.experts",), ("experts.1",)])
def test_stacks_that_transformers_may_transpose_as_it_loads(tmp_path, turned, skip):
    model = tiny_model("Qwen3VLMoeForConditionalGeneration", text_config={"moe_intermediate_size": 96}).float()
    model.save_pretrained(tmp_path / "in")
    folder, prefix = Folder(tmp_path / "in"), "model.language_model.layers.1.mlp.experts"
    stacks = {name: model.get_parameter(name).detach() for name in folder.tensors if ".experts." in name}
    folder.tensors |= {name: stack.mT if turned else stack for name, stack in stacks.items()}
    qlinear.quantize_checkpoint(folder.write(), tmp_path / "out", "w8a16", skip=skip, device="cpu")
    quantized = qlinear.from_pretrained(tmp_path / "out")
    assert (
        distance(quantized.get_submodule(f"{prefix}.2.up_proj").dequantize(), stacks[f"{prefix}.gate_up_proj"][2, 96:])
        < 0.01
    )
    assert usual_error(run(quantized), run(model)) < 0.03


def fp8_stacks(path, kind="qwen3_moe", block=(128, 128), turned=False, **changes):
    """Quantized by transformers' own code. Returns the folder, and the model that it stands for."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    model, settings = float_model(kind, **changes), {"quant_method": "fp8", "weight_block_size": block}
    model.save_pretrained(path, save_original_format=False)
    folder = Folder(path)
    quantize = Fp8Quantize(
        SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(weight_block_size=block))
    )
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            made = quantize.convert({name: [stack.detach()]})
            codes, scales = made[name], made[f"{name}_scale_inv"]
            for dim in (1, 2):
                scales = scales.repeat_interleave(codes.shape[dim] // scales.shape[dim], dim)
            stack.data = codes.float() * scales
            folder.tensors |= {key: one.mT if turned else one for key, one in made.items()}
    folder.config["quantization_config"] = settings
    folder.write()
    return folder, model


@pytest.mark.parametrize(
    "options",
    [
        {"moe_intermediate_size": 256},
        {"moe_intermediate_size": 256, "turned": True},
        {"block": None},
        {"kind": "gpt_oss", "block": None, "turned": True},
    ],
    ids=str,
)
def test_fp8_experts_load_from_stacks(tmp_path, options):
    folder, twin = fp8_stacks(tmp_path / "in", **options)
    model = qlinear.from_pretrained(folder.path, "w8a16")
    assert len(quantized_layers(model)) == 24 and distance(logits(model), logits(twin)) < 1e-5
    qlinear.from_pretrained(folder.path).save_pretrained(tmp_path / "out")
    assert_same_layers(qlinear.from_pretrained(tmp_path / "out"), model)


def test_static_scales_load_from_stacks(tmp_path):
    folder, _ = fp8_stacks(tmp_path, block=None)
    stacks = [name for name in folder.tensors if name.endswith("_proj")]
    folder.tensors |= {f"{name}_activation_scale": torch.tensor([0.5, 1, 2, 4]) for name in stacks}
    folder.settings["activation_scheme"] = "static"
    experts = qlinear.from_pretrained(folder.write()).model.layers[1].mlp.experts
    assert all(experts.projections()) and experts.get_submodule("2.up_proj").packed.static_range().scale == 2


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("down_proj_scale_inv", lambda one: one[:3], "does not go with a stack of"),
        ("down_proj_scale_inv", lambda one: one[:, :, :1], "holds .*0.down_proj.weight_scale_inv, which is F32"),
        ("down_proj", lambda one: one[:, :64], "config calls for .4, 128, 256."),
        ("gate_up_proj_scale_inv", lambda one: one[:, :3], "span both the gate's and the up"),
    ],
)
def test_a_damaged_stack_is_refused_by_name(tmp_path, suffix, change, cause):
    folder, name = fp8_stacks(tmp_path, moe_intermediate_size=256)[0], f"model.layers.1.mlp.experts.{suffix}"
    folder.tensors[name] = change(folder.tensors[name])
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        qlinear.from_pretrained(folder.write())


def test_blocks_that_span_the_gate_and_the_up_projection_are_refused(tmp_path):
    folder, _ = fp8_stacks(tmp_path, block=(96, 128), hidden_size=384, moe_intermediate_size=384)
    folder.settings["weight_block_size"] = [100, 128]  # which gives as many
    with pytest.raises(ValueError, match="span both"):
        qlinear.from_pretrained(folder.write())


@pytest.mark.filterwarnings("ignore:qlinear")
def test_experts_of_packed_version_1_load_whole(device):
    """Its first block has one scheme. The second has several, and a float expert."""
    expected, model = json.loads((VERSION_1 / "expected.json").read_text()), qlinear.from_pretrained(VERSION_1)
    sums = {name: float(layer.dequantize().double().square().sum()) for name, layer in quantized_layers(model).items()}
    assert sums == pytest.approx(expected["weights"], rel=1e-12)
    assert [all(block.projections()) for block in blocks_of(model)] == [True, False]
    model = model.to(device, torch.bfloat16) if device == "cuda" else model
    assert distance(logits(model)[0, -1], torch.tensor(expected["logits"])) < (0.02 if device == "cuda" else 1e-4)


def test_sparse_attentions_indexer_stays_float_unless_named():
    for include, converted in (((), 0), ("indexer", 3)):
        report = qlinear.quantize_model(tiny_model("GlmMoeDsaForCausalLM"), "w8a16", include=include)
        assert sum("layers.0.self_attn.indexer" in name for name in report.converted) == converted


def test_experts_that_cannot_be_replaced_stay_float_and_say_why():
    model = float_model("mixtral")
    model.model.layers[1].mlp.experts.register_forward_hook(lambda *_: None)
    assert "hooks" in qlinear.quantize_model(model).skipped["model.layers.1.mlp.experts"]
    with pytest.warns(UserWarning, match="pass the module that holds it"):
        qlinear.quantize_model(float_model("mixtral").model.layers[0].mlp.experts)


def test_experts_that_an_encoder_and_a_decoder_share_stay_float():
    sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    if (model := tiny_model("DiffusionGemmaForBlockDiffusion", text_config=sizes)) is None:
        pytest.skip("this release lacks it")
    assert "tied" in qlinear.quantize_model(model).skipped["model.decoder.layers.0.experts"]


@pytest.mark.filterwarnings("error:qlinear.*one at a time")
@pytest.mark.parametrize("when", ["loading", "afterwards"])
def test_offloaded_experts_give_the_same_model(tmp_path, device, when):
    float_model("gpt_oss").save_pretrained(tmp_path / "in")
    home, options = 0 if device == "cuda" else "cpu", {"dtype": torch.bfloat16}
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), home)
    spread = options | {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "disk"}
    if when == "loading":
        model = qlinear.from_pretrained(tmp_path / "in", "w4a16", **spread)
    else:
        qlinear.quantize_model(model := transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", **spread))
    expected = qlinear.from_pretrained(tmp_path / "in", "w4a16", device_map=device, **options)
    assert usual_error(logits(model), logits(expected)) <= (0.015 if device == "cuda" else 0)  # scales may tie
    assert [all(block.projections()) for block in blocks_of(model)] == [True, False]
    model.save_pretrained(tmp_path / "out")
    assert_same_layers(qlinear.from_pretrained(tmp_path / "out"), expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:qlinear.*FP8 activations need")
@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM", "Llama4ForCausalLM"])
@torch.no_grad()
def test_a_models_block_never_waits_for_the_device(name):
    qlinear.quantize_model(model := tiny_model(name).cuda())
    layer = model.model.layers[-1]
    block, x = getattr(layer, "mlp", None) or layer.feed_forward, torch.randn(2, 9, 128, device="cuda").bfloat16()
    expected, graph = block(x)[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = block(x)[0]
    graph.replay()
    assert torch.equal(found, expected)


def test_a_model_compiles_without_a_break_and_generates_with_a_static_cache(device):
    qlinear.quantize_model(model := float_model("qwen3_moe").to(device, torch.bfloat16))
    compiled = torch.compile(model.model.layers[0].mlp, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        x = torch.randn(2, 5, 128, device=device).bfloat16()
        assert torch.equal(compiled(x), model.model.layers[0].mlp(x))
    prompt, options = TOKENS[:1].to(device), {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(
        model.generate(prompt, cache_implementation="static", **options)[:, :13],
        model.generate(prompt, **options)[:, :13],
    )
