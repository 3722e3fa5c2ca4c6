import copy
import gc
import pickle
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import qlinear
from qlinear import QuantLinear
from qlinear.cli import main
from qlinear.hf import fill
from tiny_checkpoints import (
    CONFIGS,
    FIRST,
    TOKENS,
    Folder,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    assert_same_layers,
    ct_config,
    distance,
    float_model,
    gptq_config,
    is_projection,
    logits,
    quantized_layers,
)

pytestmark = pytest.mark.filterwarnings(
    "error:qlinear",
    "ignore:qlinear.*FP8 activations need",
    "ignore:qlinear. plain transformers cannot read",
    "ignore:qlinear.*are saved as groups of 64",
)


def gptq_folder(path, **keywords):
    return Folder.quantized(path, gptq_config(), as_gptq, **keywords)


@pytest.mark.parametrize("kind", sorted(CONFIGS.keys() - {"gpt_oss"}))
def test_architectures(tmp_path, device, kind):
    folder = gptq_folder(tmp_path, kind=kind)
    model = qlinear.from_pretrained(tmp_path, device_map=device, dtype=torch.float16 if device == "cuda" else "auto")
    folder.check(model, 1e-5 if device == "cpu" else 0.06 if "num_experts_per_tok" in CONFIGS[kind] else 4e-3)
    assert type(model) is type(folder.twin) and not any(module.training for module in model.modules())
    assert model.generate(TOKENS.to(device), max_new_tokens=3, min_new_tokens=3).shape == (2, 15)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mamba2", {"num_heads": 2, "n_groups": 1}),  # whose config holds an infinity
        ("mamba", {}),  # which initializes its layers' biases for them
    ],
)
def test_state_space_models(tmp_path, kind, sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, hidden_size=64, num_hidden_layers=1, **sizes)
    folder = gptq_folder(tmp_path, model=transformers.AutoModelForCausalLM.from_config(config))
    model = qlinear.from_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "qlinear: code computes with QuantLinear.weight")
        folder.check(model)


def test_mixtral_loads_under_either_naming(tmp_path):
    folder = gptq_folder(tmp_path, kind="mixtral", chosen=lambda name: is_projection(name) and "layers.0" in name)
    assert "model.layers.0.block_sparse_moe.experts.3.w3.qweight" in folder.tensors
    for old, new in {"block_sparse_moe": "mlp", ".w1": ".gate_proj", ".w3": ".up_proj", ".w2": ".down_proj"}.items():
        folder.tensors = {name.replace(old, new): tensor for name, tensor in folder.tensors.items()}
    model = qlinear.from_pretrained(folder.write())
    folder.check(model)
    assert isinstance(model.get_submodule("model.layers.0.mlp.experts.3.up_proj"), QuantLinear)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_some_experts_may_stay_float(tmp_path, kind):
    def chosen(name):
        return is_projection(name) and "0.block_sparse" not in name and "0.mlp" not in name and "experts.2" not in name

    folder = gptq_folder(tmp_path / "in", kind=kind, chosen=chosen)
    model = qlinear.from_pretrained(folder.path)
    folder.check(model)
    model.save_pretrained(tmp_path / "out")
    folder.check(qlinear.from_pretrained(tmp_path / "out"))


def test_llama_4_experts_load(tmp_path):
    sizes = CONFIGS["mixtral"] | {"intermediate_size_mlp": 128, "head_dim": 64}
    original = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes)).eval()
    original.save_pretrained(tmp_path)
    folder, expected = Folder(tmp_path), logits(original)
    for name in [name for name in folder.tensors if ".experts." in name]:
        del folder.tensors[name]
        stack, _, projection = name.rpartition(".")
        for index, weight in enumerate(original.get_parameter(name).detach()):
            parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
            for part, rows in zip(parts, weight.T.chunk(len(parts)), strict=True):
                scales = rows.abs().amax(1, keepdim=True) / 127
                folder.tensors[f"{stack}.{index}.{part}.weight"] = (rows / scales).round().char()
                folder.tensors[f"{stack}.{index}.{part}.weight_scale"] = scales
    folder.config["quantization_config"] = ct_config(format="int-quantized", num_bits=8, strategy="channel")
    model = qlinear.from_pretrained(folder.write())
    assert len(quantized_layers(model)) == 24 and distance(logits(model), expected) < 0.02


def test_a_missing_expert_is_named(tmp_path):
    folder = gptq_folder(tmp_path, kind="qwen3_moe")
    folder.tensors = {name: tensor for name, tensor in folder.tensors.items() if "1.mlp.experts.2." not in name}
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.experts.2.\* is missing"):
        qlinear.from_pretrained(folder.write())


def test_a_quantized_router_or_embedding_is_expanded_and_reported(tmp_path):
    folder = gptq_folder(tmp_path, kind="qwen3_moe", chosen=lambda name: name != "lm_head")
    with pytest.warns(UserWarning, match="expanded to floats") as caught:
        model = qlinear.from_pretrained(folder.write())
    assert distance(logits(model), logits(folder.twin)) < 1e-5 and len(caught) == 2


def test_skipping_the_router_leaves_gate_proj_quantized(tmp_path):
    settings = ct_config() | {"ignore": ["lm_head", "model.layers.0.mlp.gate", r"re:.*mlp\.gate$"]}
    folder = Folder.quantized(tmp_path, settings, as_packed_ct, kind="qwen3_moe")
    folder.check(qlinear.from_pretrained(tmp_path))


@pytest.mark.parametrize("head_is_saved", [False, True])
@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_a_tied_head_is_the_embedding(tmp_path, head_is_saved, scheme):
    float_model("qwen2").save_pretrained(tmp_path / "in")
    folder = Folder(tmp_path / "in") if scheme else gptq_folder(tmp_path / "in", kind="qwen2")
    embedding = folder.tensors["model.embed_tokens.weight"]
    folder.tensors |= {"lm_head.weight": embedding} if head_is_saved else {}
    model = qlinear.from_pretrained(folder.write(), scheme)
    model.save_pretrained(tmp_path / "out")
    for one in (model, qlinear.from_pretrained(tmp_path / "out")):
        assert one.lm_head.weight is one.model.embed_tokens.weight and torch.equal(one.lm_head.weight, embedding)


def test_a_quantized_head_wins_over_a_tied_config(tmp_path):
    folder = gptq_folder(tmp_path / "in", chosen=lambda name: "embed" not in name)
    folder.config["tie_word_embeddings"] = True
    model = qlinear.from_pretrained(folder.write())
    model.tie_weights()
    model.save_pretrained(tmp_path / "out")
    folder.check(model)
    folder.check(qlinear.from_pretrained(tmp_path / "out"))
    main(["pack", str(folder.path), str(tmp_path / "converted"), "--to", "compressed-tensors"])
    assert Folder(tmp_path / "converted").config["tie_word_embeddings"] is False


def test_keywords_reach_transformers(tmp_path):
    folder = gptq_folder(tmp_path, kind="gpt_neox")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(tmp_path)
    keywords = {"dtype": "bfloat16", "attn_implementation": "eager", "use_cache": False, "output_loading_info": True}
    model, info = qlinear.from_pretrained(str(tmp_path), **keywords)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.max_new_tokens == 7 and model.name_or_path == str(tmp_path)
    assert not any(info.values())
    folder.check(model, 0.025)  # whose fp16 scales were not cast


@pytest.mark.parametrize("kind", CONFIGS)
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, device, kind):
    float_model(kind).save_pretrained(tmp_path)
    keywords = {"device_map": device, "dtype": torch.bfloat16}
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **keywords)
    qlinear.quantize_model(expected, "w4a16-asym", group_size=32)
    config = qlinear.QuantizationConfig("w4a16-asym", group_size=32)
    for model in (
        qlinear.from_pretrained(tmp_path, "w4a16-asym", group_size=32, **keywords),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, **keywords),
    ):
        assert_same_layers(model, expected)
        assert model.state_dict().keys() == expected.state_dict().keys()
        assert torch.equal(logits(model), logits(expected))


def test_every_scheme_quantizes_while_loading(tmp_path, scheme):
    original = float_model()
    original.save_pretrained(tmp_path)
    model = qlinear.from_pretrained(tmp_path, scheme, skip="lm_head")
    assert {layer.scheme.name for layer in quantized_layers(model).values()} == {scheme}
    assert type(model.lm_head) is nn.Linear and distance(logits(model), logits(original)) < 0.2


def test_no_float_copy_is_ever_whole(tmp_path, monkeypatch):
    float_model(num_hidden_layers=4).save_pretrained(tmp_path)
    counts, quantize = [], fill.quantize_weight

    def counting(weight, scheme, **options):
        alive = (one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter) and not one.is_meta)
        counts.append(len({one.data_ptr() for one in alive if one.shape == (192, 128) and one.dtype == torch.float16}))
        return quantize(weight, scheme, **options)

    monkeypatch.setattr(fill, "quantize_weight", counting)
    gc.collect()
    qlinear.from_pretrained(tmp_path, "w4a16", dtype=torch.float16, skip=["self_attn", "down_proj", "lm_head"])
    assert counts == [1] * 8


def test_errors_while_quantizing_name_the_tensor(tmp_path):
    float_model().save_pretrained(tmp_path)
    folder, config = Folder(tmp_path), qlinear.QuantizationConfig()
    folder.tensors[f"{FIRST}.weight"][0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"model.safetensors: {FIRST}.weight holds NaN"):
        qlinear.from_pretrained(folder.write(), "w4a16")
    for replacement, cause in [({f"{FIRST}.weight": torch.ones(3, 5)}, r"is \[3, 5\]"), ({}, "is missing")]:
        folder.tensors.pop(f"{FIRST}.weight")
        folder.tensors |= replacement
        with pytest.raises(ValueError, match=f"{FIRST}.weight {cause}"):
            transformers.AutoModelForCausalLM.from_pretrained(folder.write(), quantization_config=config)


def test_a_float_checkpoint_without_a_scheme_says_so(tmp_path):
    original = float_model()
    original.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no quantized layer; pass scheme="):
        model = qlinear.from_pretrained(tmp_path)
    assert torch.equal(logits(model), logits(original)) and not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("scheme", ["w4a8-fp8", "w4a8-int8"])
def test_a_scheme_chooses_a_quantized_checkpoints_activations(tmp_path, device, scheme):
    folder = Folder.quantized(tmp_path, gptq_config(sym=False), as_gptq, zeros=True)
    model = qlinear.from_pretrained(tmp_path, scheme, device_map=device, dtype=torch.float16)
    folder.check(model, 0.09)
    assert {str(layer.scheme) for layer in quantized_layers(model).values()} == {f"{scheme}, groups of 64"}


def test_a_scheme_can_drop_activation_quantization(tmp_path):
    settings = ct_config({"num_bits": 8, "strategy": "token", "dynamic": True}, format="int-quantized")
    Folder.quantized(tmp_path, settings, as_unpacked).check(qlinear.from_pretrained(tmp_path, "w4a16"))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"scheme": "fp8-block"}, ValueError, "not quantized again"),
        ({"scheme": "w4a16", "group_size": 32}, ValueError, "never quantizes again"),
        ({"scheme": "w4a16", "skip": "lm_head"}, ValueError, "never quantizes again"),
        ({"scheme": "w3"}, ValueError, "unknown scheme"),
        ({"group_size": 32}, TypeError, "needs scheme="),
        ({"quantization_config": {"quant_method": "gptq"}}, TypeError, "QuantizationConfig"),
    ],
)
def test_bad_requests(tmp_path, keywords, error, message):
    with pytest.raises(error, match=message):
        qlinear.from_pretrained(gptq_folder(tmp_path).path, **keywords)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("scheme", [None, "w4a16"])
@pytest.mark.parametrize("aside", ["cpu", "disk"])
def test_offloaded_layers_compute_and_save_the_same(tmp_path, device, kind, scheme, aside):
    float_model(kind).save_pretrained(tmp_path / "in") if scheme else gptq_folder(tmp_path / "in", kind=kind)
    keywords = {"scheme": scheme, "dtype": torch.bfloat16}
    whole = qlinear.from_pretrained(tmp_path / "in", device_map=device, **keywords)
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, 0 if device == "cuda" else "cpu") | {"model.layers.1": aside}
    model = qlinear.from_pretrained(tmp_path / "in", device_map=places, offload_folder=tmp_path / "aside", **keywords)

    # Quantizing on a CPU and on a GPU may break a tie between two scales differently.
    assert distance(logits(model), logits(whole)) <= (0.06 if scheme and device == "cuda" else 0)
    assert model.model.layers[1].self_attn.q_proj.codes.is_meta == (aside != device)
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits(qlinear.from_pretrained(tmp_path / "out", device_map=device)), logits(model))


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_an_automatic_device_map_counts_the_packed_size(tmp_path, scheme):
    original = float_model(num_hidden_layers=8)
    original.save_pretrained(tmp_path / "in") if scheme else gptq_folder(tmp_path / "in", model=original)
    size = sum(tensor.nbytes for tensor in qlinear.from_pretrained(tmp_path / "in", scheme).state_dict().values())
    for share, offloads in ((1.4, False), (0.7, True)):
        limits = {"max_memory": {"cpu": int(share * size)}, "offload_folder": tmp_path / "aside"}
        model = qlinear.from_pretrained(tmp_path / "in", scheme, device_map="auto", **limits)
        assert ("disk" in getattr(model, "hf_device_map", {}).values()) == offloads


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8-block"])
def test_generating_with_half_the_layers_on_the_cpu(tmp_path, scheme):
    original = float_model(num_hidden_layers=8)
    original.save_pretrained(tmp_path) if scheme else gptq_folder(tmp_path, model=original)
    whole = qlinear.from_pretrained(tmp_path, scheme, device_map="cuda", dtype=torch.bfloat16)
    size = sum(tensor.nbytes for tensor in whole.state_dict().values())
    limits = {0: int(0.65 * size), "cpu": 1 << 30}  # of which one layer's worth is kept free for the visitors
    model = qlinear.from_pretrained(tmp_path, scheme, device_map="auto", max_memory=limits, dtype=torch.bfloat16)

    assert 3 <= sum(layer.mlp.down_proj.codes.is_meta for layer in model.model.layers) <= 5
    # Quantizing on a CPU and on a GPU may round differently.
    assert distance(logits(model), logits(whole)) <= (0.06 if scheme else 0)
    found, expected = (one.generate(TOKENS.cuda(), max_new_tokens=8, min_new_tokens=8) for one in (model, whole))
    assert found.shape == (2, 20) and (scheme or torch.equal(found, expected))


def test_offloaded_layers_generate_and_pass_gradients_on(tmp_path, device):
    gptq_folder(tmp_path / "in")
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(parts, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    keywords, outcomes = {"dtype": torch.bfloat16, "offload_folder": tmp_path / "aside"}, []
    for device_map in (places, device):
        model = qlinear.from_pretrained(tmp_path / "in", device_map=device_map, **keywords).requires_grad_(False)
        embedded = model.get_input_embeddings()(tokens := TOKENS.to(device)).requires_grad_()
        model(inputs_embeds=embedded, labels=tokens).loss.backward()
        outcomes.append((embedded.grad, model.generate(tokens, max_new_tokens=4, min_new_tokens=4)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_copying_moving_and_casting_leave_codes_and_scales_intact(tmp_path, device, kind):
    folder = gptq_folder(tmp_path, kind=kind, dtype=torch.float32)
    model = qlinear.from_pretrained(tmp_path, device_map=device, dtype=torch.float16)
    before = logits(model)
    blank = copy.deepcopy(model)
    for layer in quantized_layers(blank).values():
        layer.codes.zero_()
    assert not torch.equal(logits(blank), before)
    blank.load_state_dict(model.state_dict())
    for other in (
        blank,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        model.cpu().float().half().to(device),
    ):
        assert_same_layers(other, model)
        assert distance(logits(other), before) < 2e-3  # casting rounds the rotary tables
    folder.check(model.to(torch.bfloat16), 0.06)


@pytest.mark.parametrize("first", ["import qlinear", "import transformers.modeling_utils, qlinear"])
def test_importing_qlinear_registers_it(tmp_path, first):
    float_model().save_pretrained(tmp_path)
    script = f"""
import sys
{first}
assert "transformers" in {first!r} or "transformers" not in sys.modules
from transformers import AutoModelForCausalLM
config = {{"quant_method": "qlinear", "scheme": "w8a16"}}
print(AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config).model.layers[0].mlp)
"""
    command = [sys.executable, "-c", script, tmp_path]
    assert "w8a16" in subprocess.check_output(command, text=True, cwd=Path(qlinear.__file__).parents[1])


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("route", ["quantized", "while loading", "in place"])
def test_deleting_a_model_frees_it_without_the_collector(tmp_path, kind, route):
    gptq_folder(tmp_path, kind=kind) if route == "quantized" else float_model(kind).save_pretrained(tmp_path)
    gc.disable()
    try:
        if route == "in place":
            qlinear.quantize_model(model := float_model(kind))
        else:
            model = qlinear.from_pretrained(tmp_path, "w4a16")
        model.generate(TOKENS, max_new_tokens=2)
        tensors = [weakref.ref(tensor) for tensor in (*model.parameters(), *model.buffers())]
        del model
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.parametrize("prefixed", [False, True])
def test_an_embedding_model_needs_no_head(tmp_path, prefixed):
    original = float_model()
    (original if prefixed else original.model).save_pretrained(tmp_path / "in")
    folder = Folder(tmp_path / "in")
    folder.config["architectures"] = ["LlamaForCausalLM"]
    if prefixed:
        del folder.tensors["lm_head.weight"]
        (folder.path / "modules.json").write_text("[]")
    qlinear.quantize_checkpoint(folder.write(), tmp_path / "out", "w8a16", group_size=64)
    for model in (qlinear.from_pretrained(folder.path, "w8a16"), qlinear.from_pretrained(tmp_path / "out")):
        assert type(model) is transformers.LlamaModel and len(quantized_layers(model)) == 14
        assert distance(model(TOKENS)[0].detach(), original.model(TOKENS)[0].detach()) < 0.02


def test_a_scale_for_the_input_of_a_float_layer_is_set_aside(tmp_path):
    folder = Folder.quantized(tmp_path, ct_config(), as_packed_ct)
    folder.tensors["lm_head.input_scale"] = torch.ones(1)
    with pytest.warns(UserWarning, match="activations stay 16-bit where the weights are float"):
        folder.check(qlinear.from_pretrained(folder.write()))


def test_a_class_that_is_none_is_refused(tmp_path):
    with pytest.raises(ValueError, match="model_class must be"):
        qlinear.from_pretrained(tmp_path, model_class="AutoTokenizer")


def test_keys_that_only_some_releases_of_gptqmodel_write(tmp_path):
    folder = Folder.quantized(tmp_path, gptq_config(pack_impl="cpu", hyb_act=True), as_gptq)
    folder.check(qlinear.from_pretrained(tmp_path))
