import copy
import warnings

import accelerate
import pytest
import torch
import transformers
from torch import nn

import qlinear
from qlinear import QuantLinear, quantize_model
from qlinear.models.experts import replace_experts
from tiny_checkpoints import TOKENS, assert_same_layers, float_model, logits

SMALL = {"vocab_size": 100, "bos_token_id": 0, "eos_token_id": 1}
DECODER = SMALL | {"hidden_size": 72, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(**DECODER, tie_word_embeddings=False),
    "qwen2-tied": transformers.Qwen2Config(**DECODER, num_key_value_heads=1, tie_word_embeddings=True),
    "gpt2": transformers.GPT2Config(**SMALL, n_embd=128, n_layer=2, n_head=2),
    "neox": transformers.GPTNeoXConfig(**DECODER),
}


def build(name):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()


def float_twin(original, quantized):
    """`original`, given the weights that `quantized` stands for."""
    for name, layer in quantized.named_modules():
        if isinstance(layer, QuantLinear):
            module = original.get_submodule(name)
            module.weight.data = layer.dequantize() if isinstance(module, nn.Linear) else layer.dequantize().T
    return original


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-asym"])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_a_converted_model_computes_its_dequantized_twin(device, name, scheme):
    original = build(name).to(device)
    for parameter in original.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter) * 0.1)  # biases start at zero, which would hide a lost one
    model = copy.deepcopy(original)
    report = quantize_model(model, scheme, group_size=64)
    tokens = torch.randint(100, (2, 9), device=device)
    unquantized = original(tokens).logits
    expected = float_twin(original, model)(tokens).logits

    logits = (model.half() if device == "cuda" else model)(tokens).logits

    assert len(report.converted) >= 8
    assert (logits - expected).norm() < (3e-3 if device == "cuda" else 1e-5) * expected.norm()
    assert (logits - unquantized).norm() < 0.2 * unquantized.norm()
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 12)


@pytest.mark.parametrize("name", ["qwen2-tied", "gpt2"])
def test_a_tied_head_stays_tied(name):
    model = build(name)
    report = quantize_model(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert "tied" in report.skipped["lm_head"] and "lm_head" in str(report)


def test_t5_which_reads_its_layers_weight_runs_without_expanding_them():
    config = transformers.T5Config(vocab_size=50, d_model=64, d_ff=128, d_kv=32, num_heads=2, num_layers=1)
    model = transformers.T5Model(config).eval()
    original = copy.deepcopy(model)
    quantize_model(model)
    tokens = {"input_ids": torch.randint(50, (1, 5)), "decoder_input_ids": torch.randint(50, (1, 3))}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qlinear")
        torch.testing.assert_close(model(**tokens)[0], float_twin(original, model)(**tokens)[0])


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_stacked_experts_become_single_layers_that_compute_the_same(kind):
    model = float_model(kind)
    expected = logits(model)
    for index in range(len(model.model.layers)):
        replace_experts(model, f"model.layers.{index}.mlp.experts")
    torch.testing.assert_close(logits(model), expected)


def test_experts_are_converted_unless_skipped():
    model = float_model("qwen3_moe")
    report = quantize_model(model, "w8a16", skip=["layers.1.mlp.experts", "self_attn", "lm_head"])
    assert len(report.converted) == 12 and report.skipped["model.layers.1.mlp.experts"] == "named in skip"
    assert isinstance(model.get_submodule("model.layers.0.mlp.experts.3.gate_proj"), QuantLinear)
    assert report.skipped["model.layers.0.mlp.gate.weight"] == "an MoE router"


@pytest.mark.parametrize("router", ["gate", "gate.wg", "router", "router.layer", "shared_expert_gate"])
def test_routers_stay_float_and_other_gates_do_not(router):
    outer, _, inner = router.partition(".")
    routing = nn.ModuleDict({inner: nn.Linear(32, 4)}) if inner else nn.Linear(32, 4)
    experts = nn.ModuleList([nn.ModuleDict({"gate": nn.Linear(32, 32)})])
    report = quantize_model(nn.ModuleDict({outer: routing, "experts": experts}))
    assert (report.converted, report.skipped) == (["experts.0.gate"], {router: "an MoE router"})


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Plain(nn.Linear):
    pass


def test_the_report_accounts_for_every_weight():
    shared, hooked, patched = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
    hooked.register_forward_hook(lambda *_: None)
    patched.forward = lambda x: x
    model = nn.ModuleDict(
        {
            "first": shared,
            "again": shared,
            "subclass": Plain(64, 64),
            "custom": Doubling(64, 64),
            "patched": patched,
            "hooked": hooked,
            "attention": nn.MultiheadAttention(64, 2),
            "embedding": nn.Embedding(10, 64),
            "experts": nn.ParameterDict({"up": torch.randn(4, 64, 64)}),
        }
    )

    report = quantize_model(model)

    assert report.converted == ["first", "again", "subclass"]
    assert isinstance(model["first"], QuantLinear) and model["first"] is model["again"]
    assert report.skipped == {
        "custom": "has its own forward",
        "patched": "has its own forward",
        "hooked": "has forward hooks, which would be lost",
        "attention.in_proj_weight": "a weight outside any linear layer",
        "attention.out_proj": "its parent reads the weight directly",
        "embedding.weight": "an embedding",
        "experts.up": "a weight outside any linear layer",
    }
    assert report.bytes_after < report.bytes_before
    assert "85% of the weights stay float" in str(report)
    with pytest.raises(TypeError, match="own forward"):
        QuantLinear.from_float(model["custom"])


def test_converting_twice_changes_nothing():
    model = nn.Sequential(nn.Linear(64, 64))
    quantize_model(model)
    layer = model[0]
    report = quantize_model(model, "w4a16-asym")
    assert model[0] is layer and (report.converted, report.skipped) == ([], {"0": "already quantized"})


@pytest.mark.parametrize(
    ("skip", "left"),
    [("gate", ["mlp.gate"]), (["mlp"], ["mlp.gate", "mlp.gate_proj"]), (["*_proj", "head"], ["mlp.gate_proj", "head"])],
)
def test_skip_matches_whole_parts_of_a_name(skip, left):
    mlp = nn.ModuleDict({"gate": nn.Linear(32, 4), "gate_proj": nn.Linear(32, 32)})
    model = nn.ModuleDict({"mlp": mlp, "head": nn.Linear(32, 8)})
    assert list(quantize_model(model, skip=skip).skipped) == left
    assert [name for name, module in model.named_modules() if isinstance(module, nn.Linear)] == left


def test_errors_come_before_any_change():
    model = nn.ModuleDict({"good": nn.Linear(32, 8), "bad": nn.Linear(32, 8)})
    with pytest.raises(ValueError, match="'haed' matches no module"):
        quantize_model(model, skip="haed")
    with pytest.raises(ValueError, match="'' matches no module"):
        quantize_model(model, skip=[""])
    with pytest.raises(ValueError, match="group_size"):
        quantize_model(model, group_size=100)
    model["bad"].bias.data[0] = -torch.inf
    with pytest.raises(ValueError, match="bad: the bias holds NaN"):
        quantize_model(model)
    model["bad"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="bad: the weight holds NaN"):
        quantize_model(model)
    with pytest.raises(TypeError, match="from_float"):
        quantize_model(model["good"])
    assert all(type(module) is nn.Linear for module in model.values())


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3_moe"])
@pytest.mark.parametrize("hooks", ["dispatch", "offload"])
def test_a_dispatched_model_is_converted(tmp_path, device, kind, hooks):
    expected = float_model(kind).to(device, torch.bfloat16)
    model = copy.deepcopy(expected)
    if hooks == "offload":
        accelerate.cpu_offload(model, torch.device(device))
    else:
        parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
        places = dict.fromkeys(parts, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
        accelerate.dispatch_model(model, places, offload_dir=tmp_path / "aside")
    assert quantize_model(model, group_size=64).converted == quantize_model(expected, group_size=64).converted
    assert model.model.layers[1].self_attn.q_proj.codes.is_meta
    tokens = TOKENS.to(device)
    assert torch.equal(model(tokens).logits, expected(tokens).logits)
    model.save_pretrained(tmp_path / "out")
    assert_same_layers(qlinear.from_pretrained(tmp_path / "out"), expected)
