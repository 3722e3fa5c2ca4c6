"""Two ranks on gloo against one process. One launch runs every job, since starting the ranks is what takes time."""

import functools
import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import qlinear
from architectures import tiny_model
from helpers import SCHEMES
from qlinear.cli import main
from tiny_checkpoints import (
    CONFIGS,
    Folder,
    as_awq,
    as_gptq,
    as_packed_ct,
    as_unpacked,
    ct_config,
    distance,
    float_model,
    gptq_config,
    is_projection,
)

SCRIPT = Path(__file__).with_name("rank_script.py")
attempt = runpy.run_path(str(SCRIPT))["attempt"]
TWO = {"distributed": {"tp_size": 2}}
# Halves of o_proj are whole groups of 128 columns. Those of the MLP are 192 wide, and those of the head uneven.
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 384}
BIASES = {"attention_bias": True, "mlp_bias": True}
O_PROJ, DOWN = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj"


def llama(**changes):
    return float_model(**SIZES | BIASES | changes)


def floats(kind, **changes):
    return lambda path: float_model(kind, **SIZES | changes).save_pretrained(path)


def stored(settings, store, model=llama, **options):
    return lambda path: Folder.quantized(path, settings, store, model=model(), **options)


def packed(make):
    def write(path):
        make(path.with_name(f"{path.name}-source"))
        main(["pack", f"{path}-source", str(path)])

    return write


def with_static_range(codes):
    return as_unpacked(codes) | {"input_scale": torch.tensor([0.03]), "input_zero_point": torch.tensor([-7.0])}


def tied_with_quantized_head(path):
    folder = Folder.quantized(path, gptq_config(), as_gptq, model=llama(), chosen=lambda name: "embed" not in name)
    folder.config["tie_word_embeddings"] = True
    folder.write()


def latent_attention(path):
    sizes = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 1}
    config = transformers.AutoConfig.for_model("deepseek_v2", **CONFIGS["llama"] | sizes | {"num_key_value_heads": 2})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)


GPTQ = stored(gptq_config(group_size=128, sym=False), as_gptq, group=128, zeros=True)
ACT_ORDER = stored(gptq_config(desc_act=True), as_gptq, act_order=True)
FP8_BLOCK = stored(
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
    functools.partial(as_unpacked, scale="weight_scale_inv"),
    fp8=True,
    group=128,
    rows=128,
)
INT8 = {"num_bits": 8, "type": "int"}
STATIC = ct_config(INT8 | {"symmetric": False}, "int-quantized", **INT8, strategy="channel", group_size=None)
FLOAT = floats("llama", **BIASES)
MIXTRAL = functools.partial(float_model, "mixtral", **SIZES)

# What writes the checkpoint, the keywords that load it, and which row-wise layers have to gather their input.
MODELS = {
    "gptq": (GPTQ, {}, []),
    "gptq as w4a8": (GPTQ, {"scheme": "w4a8-fp8"}, [O_PROJ, DOWN]),
    "gptq per channel": (stored(gptq_config(group_size=-1), as_gptq, group=-1), {}, []),
    "act-order": (ACT_ORDER, {}, [O_PROJ, DOWN]),
    "awq": (stored({"quant_method": "awq", "bits": 4, "group_size": 64}, as_awq, zeros=True), {}, []),
    "auto-round": (stored({"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True}, as_gptq), {}, []),
    "compressed-tensors": (stored(ct_config(), as_packed_ct), {}, []),
    "static int8": (stored(STATIC, with_static_range, bits=8, group=-1), {}, []),
    "fp8 blocks": (FP8_BLOCK, {}, [DOWN]),
    "fp8 weights only": (FP8_BLOCK, {"scheme": "w8a16"}, [DOWN]),
    "packed int4": (packed(GPTQ), {}, []),
    "packed act-order": (packed(ACT_ORDER), {}, [O_PROJ, DOWN]),
    "packed fp8": (packed(FP8_BLOCK), {}, [DOWN]),
    **{
        f"float as {name}": (FLOAT, {"scheme": name}, {None: [], "group": [DOWN]}.get(scope, [O_PROJ, DOWN]))
        for name, (*_, scope) in SCHEMES.items()
    },
    "some layers float": (FLOAT, {"scheme": "w4a16", "skip": ["layers.1", "up_proj", "lm_head"]}, []),
    "odd sizes": (
        floats("llama", intermediate_size=201, vocab_size=97),
        {"scheme": "w4a16-asym", "include": "lm_head"},
        [DOWN],
    ),
    "odd sizes per channel": (floats("llama", intermediate_size=201), {"scheme": "w8a16", "group_size": -1}, []),
    "tied head": (floats("qwen2"), {"scheme": "w4a16"}, []),
    "quantized head, tied config": (tied_with_quantized_head, {}, []),
    "quantized embedding": (stored(gptq_config(), as_gptq, chosen=lambda name: True), {}, []),
    "phi3 as int4": (floats("phi3"), {"scheme": "w4a16"}, []),
    "phi3 as fp8": (floats("phi3"), {"scheme": "fp8-channel"}, []),
    "gpt_neox": (floats("gpt_neox"), {"scheme": "w4a16"}, []),
    "latent attention": (latent_attention, {"scheme": "w4a16"}, []),
    "mixtral": (stored(gptq_config(), as_gptq, model=MIXTRAL), {}, []),
    "a float expert": (
        stored(gptq_config(), as_gptq, model=MIXTRAL, chosen=lambda name: is_projection(name) and "ts.2" not in name),
        {},
        [],
    ),
    "qwen3_moe": (floats("qwen3_moe"), {"scheme": "fp8-tensor"}, [O_PROJ]),
    "llama 4": (lambda path: tiny_model("Llama4ForCausalLM").float().save_pretrained(path), {"scheme": "w4a16"}, []),
    "a rank without experts": (floats("mixtral", num_local_experts=1, num_experts_per_tok=1), {"scheme": "w4a16"}, []),
    "float experts": (floats("qwen3_moe"), {"scheme": "w4a16", "skip": "experts", "dtype": torch.float32}, []),
}
OWN_PLAN = {"model.layers.*.mlp.up_proj": "colwise_rep", "model.layers.*.mlp.gate_proj": "colwise_rep"}
SPELLINGS = {
    "tp_plan": {"tp_plan": "auto"},
    "tp_size": {"tp_plan": "auto", "tp_size": 2},
    "dict": {"distributed_config": {"tp_size": 2}},
    "own plan": {"distributed": {"tp_size": 2, "tp_plan": OWN_PLAN | {"model.layers.*.mlp.down_proj": "rowwise_rep"}}},
    "transformers": TWO | {"through_transformers": True, "quantization_config": {"quant_method": "qlinear"}},
}


def planned(plan):
    return {"distributed": {"tp_size": 2, "tp_plan": plan}}


REFUSALS = {
    "save": (GPTQ, TWO | {"action": "save"}, "cannot be saved. Load it in one process"),
    "quantize_model": (FLOAT, TWO | {"action": "quantize", "through_transformers": True}, "Quantize it as it loads"),
    "fsdp": (GPTQ, {"distributed": {"fsdp_size": 2}}, "Leave out fsdp_size"),
    "pipeline": (GPTQ, {"distributed": {"pp_size": 2}}, "Leave out pp_size"),
    "expert parallel": (
        floats("qwen3_moe"),
        {"scheme": "w4a16", "distributed": {"tp_size": 2, "enable_expert_parallel": True}},
        "spreads its experts too",
    ),
    "heads": (floats("llama", num_key_value_heads=1), TWO | {"scheme": "w4a16"}, r"[kv]_proj: .* its heads, 1"),
    "style": (GPTQ, planned({"model.layers.*.mlp.up_proj": "packed_colwise"}), "up_proj is quant.*'packed_colwise'"),
    "parent's style": (GPTQ, planned({"model.layers.*.mlp": "all_reduce"}), r"layers.\d.mlp as 'all_reduce'"),
    "wrong plan": (
        GPTQ,
        planned(OWN_PLAN | {"model.layers.*.mlp.down_proj": "rowwise"}),
        r"down_proj: .*must be \[..., 192\]",
    ),
}
if importlib.util.find_spec("peft"):
    REFUSALS["adapter"] = (GPTQ, TWO | {"action": "adapt"}, "takes no adapter")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(make):
        torch.manual_seed(0)
        make(path := tmp_path_factory.mktemp("model") / "files")
        return path

    return folder_of


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, folder_of):
    """Each job's outcome on both ranks."""
    jobs = {name: {"folder": folder_of(make)} | TWO | keywords for name, (make, keywords, _) in MODELS.items()}
    jobs |= {name: {"folder": folder_of(make)} | keywords for name, (make, keywords, _) in REFUSALS.items()}
    for name, keywords in SPELLINGS.items():
        jobs[name] = {"folder": folder_of(FLOAT)} | ({} if name == "transformers" else {"scheme": "w4a16"}) | keywords
    jobs |= {action: jobs["fp8 blocks"] | {"action": action} for action in ("static cache", "compile")}
    jobs["bf16"] = jobs["gptq"] | {"dtype": torch.bfloat16}
    home = tmp_path_factory.mktemp("ranks")
    torch.save(jobs, home / "jobs.pt")

    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), Path(qlinear.__file__).parents[1], SCRIPT.parents[1]]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", SCRIPT, home]
    with subprocess.Popen(command, env=os.environ | settings) as launcher:
        try:
            assert launcher.wait(timeout=500) == 0
        finally:
            launcher.terminate()  # on which torchrun ends its ranks
    outcomes = [torch.load(home / f"rank{rank}.pt") for rank in range(2)]
    return {name: [outcome[name] for outcome in outcomes] for name in jobs}


def results(outcomes):
    assert not [outcome["error"] for outcome in outcomes if "error" in outcome]
    return [outcome["result"] for outcome in outcomes]


def check_outputs(outcomes, expected):
    first, second = results(outcomes)
    for key in ("logits", "gradient", "lone gradient"):
        assert distance(first[key], expected[key]) < 1e-5, key
        assert torch.equal(first[key], second[key]), key
    assert torch.equal(first["tokens"], expected["tokens"]) and torch.equal(second["tokens"], expected["tokens"])


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_are_the_model_of_one_process(ranks, folder_of, name):
    make, keywords, gathering = MODELS[name]
    (expected,) = results([attempt(folder_of(make), **keywords)])
    shards = [result["weights"] for result in results(ranks[name])]
    assert {*shards[0], *shards[1]} == expected["weights"].keys()
    for layer, weight in expected["weights"].items():
        parts = [shard[layer] for shard in shards if layer in shard]
        if len(parts) == 2 and parts[0].shape == weight.shape:  # which the plan leaves whole
            assert not re.search(r"\.([qkvo]|qkv|gate_up|down)_proj$", layer) and torch.equal(*parts), layer
            parts.pop()
        assert torch.equal(torch.cat(parts, int(len(parts[0]) == len(weight))), weight), layer
    check_outputs(ranks[name], expected)

    notices = [notice for notice in ranks[name][0]["notices"] if "gather their input" in notice]
    assert len(notices) == bool(gathering)
    for layer in {O_PROJ, DOWN} & shards[0].keys() if "phi3" not in name else ():
        assert (shards[0][layer].shape[1] == expected["weights"][layer].shape[1]) == (layer in gathering), layer


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_way_to_ask(ranks, folder_of, name):
    (expected,) = results([attempt(folder_of(FLOAT), scheme="w4a16")])
    check_outputs(ranks[name], expected)
    assert results(ranks[name])[0]["weights"][DOWN].shape == (256, 192)


def test_the_static_cache_and_the_compiler(ranks):
    expected = results(ranks["fp8 blocks"])[0]
    assert all(torch.equal(tokens, expected["tokens"]) for tokens in results(ranks["static cache"]))
    check_outputs(ranks["compile"], expected)


def test_bf16_is_as_near_to_float32_as_in_one_process(ranks, folder_of):
    exact, alone = results([attempt(folder_of(GPTQ), dtype=dtype) for dtype in (torch.float32, torch.bfloat16)])
    found = results(ranks["bf16"])[0]
    assert distance(found["logits"], exact["logits"]) < 1.5 * distance(alone["logits"], exact["logits"])


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals(ranks, name):
    for outcome in ranks[name]:
        assert re.search(REFUSALS[name][2], outcome.get("error", "no error"))


def test_a_tp_size_of_one_shards_nothing(folder_of):
    found, expected = results([attempt(folder_of(GPTQ), distributed=size) for size in ({"tp_size": 1}, None)])
    assert torch.equal(found["logits"], expected["logits"])
