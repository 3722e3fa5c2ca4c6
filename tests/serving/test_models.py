"""vLLM's models with our layers against from_pretrained, on one rank and on two. See plain_host.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from serving.cases import (
    CASES,
    TEXTS,
    expected,
    make,
    model_of,
    needs_vllm,
    rounding_bound,
    saved,
    usual_error,
    with_head,
    written,
)
from tiny_checkpoints import as_gptq, gptq_config

pytestmark = [needs_vllm, pytest.mark.timeout(1500)]

DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
WITH_EXPERTS = [name for name in CASES if any(word in name for word in ("moe", "mixtral", "gpt_oss", "modelopt"))]


def host(root, jobs, device="cpu", ranks=1):
    """Each job's outcome on rank 0. A job is a folder, and the engine's options."""
    jobs = {name: (str(folder), {"dtype": DTYPES[device]} | options) for name, (folder, options) in jobs.items()}
    (order := root / "jobs.json").write_text(
        json.dumps({"device": device, "ranks": ranks, "texts": TEXTS, "jobs": jobs})
    )
    command = [sys.executable, Path(__file__).with_name("plain_host.py"), order]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "VLLM_CACHE_ROOT": str(root)}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(ranks)]
    try:
        assert [process.wait(1200) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return torch.load(f"{order}.0.pt", map_location="cpu")


def logits_of(outcome):
    assert "error" not in outcome, outcome["traceback"]
    return outcome["logits"].float()


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    return {name: make(name, root) for name in CASES}


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory, folders):
    return host(tmp_path_factory.mktemp("one"), {name: (folder, {}) for name, folder in folders.items()})


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, folders, device):
    jobs = {name: (folder, {}) for name, folder in folders.items()}
    jobs |= {f"{name}+ep": (folders[name], {"enable_expert_parallel": True}) for name in WITH_EXPERTS}
    return host(tmp_path_factory.mktemp("two"), jobs, device, ranks=2)


@pytest.mark.parametrize("name", CASES)
def test_the_model_is_that_of_from_pretrained(on_one_rank, folders, name):
    wanted, _ = expected(folders[name], "cpu", "float32")
    assert usual_error(logits_of(on_one_rank[name]), wanted) < 1e-5


@pytest.mark.parametrize("name", [*CASES, *(f"{name}+ep" for name in WITH_EXPERTS)])
def test_the_shards_of_two_ranks_add_up_to_it(on_two_ranks, folders, device, name):
    wanted, quantizes_inputs = expected(folders[name.removesuffix("+ep")], device, DTYPES[device])
    # A rank scales its own columns of an input.
    bound = rounding_bound(quantizes_inputs) if quantizes_inputs or device == "cuda" else 1e-5
    assert usual_error(logits_of(on_two_ranks[name]), wanted) < bound
    assert "expanded" not in on_two_ranks[name]["log"]
    assert "reference" not in on_two_ranks[name]["log"]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("llama-w4a16", "model.layers.*.self_attn.qkv_proj (512 x 256, w4a16, groups of 128) runs on cpu-direct"),
        ("act-order", "gate_up_proj (1024 x 256,"),
        ("act-order-apart", "gate_up_proj (part 2 of 2, 512 x 256,"),
        ("parts-differ", "qkv_proj (part 2 of 3, 128 x 256, w8a16"),
        ("moe-fp8-block", "model.layers.*.mlp.experts (4 experts of 256 x 256, fp8-block"),
    ],
)
def test_the_log_names_each_kind_of_layer_once(on_one_rank, name, line):
    assert on_one_rank[name]["log"].count(line) == 1


def test_cached_graphs_are_kept_apart_by_the_layers_themselves(on_one_rank):
    digests = [on_one_rank[name]["digest"] for name in ("llama-w4a16", "llama-w4a16-asym", "float-layers", "packed")]
    assert len(set(digests)) == 3 and digests[0] == digests[-1]


@pytest.fixture(scope="module")
def with_options(tmp_path_factory, folders):
    root, plain, dummy = tmp_path_factory.mktemp("options"), folders["llama-w4a16"], {"load_format": "dummy"}
    model_of("llama").save_pretrained(root / "float")
    saved(root / "mixed", kind="qwen3_moe", rules={"experts.1": "w8a16"})
    damaged, tied = written(root / "damaged", gptq_config(), as_gptq), with_head(root / "tied", {})
    del damaged.tensors["model.layers.1.mlp.up_proj.scales"]
    tied.config["tie_word_embeddings"] = True
    cached = written(root / "cache", gptq_config(), as_gptq)
    cached.tensors |= {
        f"model.layers.{n}.self_attn.{one}_scale": torch.tensor(n + 0.25) for n in (0, 1) for one in "kv"
    }
    graphs = {"enforce_eager": False, "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}
    jobs = {
        "without the flag": (root / "float", {"quantization": None}),
        "compiled": (
            folders["parts-differ"],
            {"enforce_eager": False, "compilation_config": {"mode": 2, "cudagraph_mode": "NONE"}},
        ),
        "16-bit cache": (cached.write(), {}),
        "FP8 cache": (cached.path, {"kv_cache_dtype": "fp8"}),
        "scheme": (plain, {"additional_config": {"qlinear": {"scheme": "w4a8-int8"}}}),
        "invariant": (folders["moe-w4a16"], {"additional_config": {"qlinear": {"batch_invariant": True}}}),
        "other weights": (plain, {"additional_config": {"qlinear": {"scheme": "fp8-block"}}}),
        "unknown option": (plain, {"additional_config": {"qlinear": {"schema": "w4a8-int8"}}}),
        "float": (root / "float", {}),
        "damaged": (damaged.write(), {}),
        "tied": (tied.write(), {}),
        "untied": (tied.path, {"hf_overrides": {"tie_word_embeddings": False}}),
        "mixed": (root / "mixed", {}),
        "mixed in graphs": (root / "mixed", graphs),
        "offloaded": (plain, {"cpu_offload_gb": 1}),
        "streamed": (plain, {"load_format": "sharded_state"}),
        "dummy float": (root / "float", dummy),
        "dummy modelopt": (folders["modelopt"], dummy),
        **{f"dummy {name}": (folders[name], dummy) for name in RANDOM},
    }
    outcomes = host(root, jobs)
    return {name: outcome | {"folder": jobs[name][0]} for name, outcome in outcomes.items()}


RANDOM = {
    "moe-w4a16": "4 experts of 256 x 256, w4a16, groups of 128",
    "awq": "w4a16-asym, groups of 64",
    "ragged-blocks": "fp8-block, blocks of 128 x 128",
    "gpt_oss-own-format": "4 experts of 512 x 256, mxfp4",
}


@pytest.mark.parametrize("name", ["without the flag", "compiled", "16-bit cache", "untied", "mixed", "invariant"])
def test_options_that_leave_the_model_as_it_is(with_options, name):
    outcome = with_options[name]
    assert usual_error(logits_of(outcome), expected(outcome["folder"], "cpu", "float32")[0]) < 1e-5
    assert bool(outcome["log"]) == (name != "without the flag")


def test_an_fp8_cache_gets_the_stored_scales(with_options):
    assert with_options["FP8 cache"].get("key scales") == [0.25, 1.25], with_options["FP8 cache"]


def test_batch_invariance_reaches_layers_and_experts(with_options):
    for name, wanted in (("invariant", True), ("mixed", False)):
        assert with_options[name]["invariant"] == {("QuantLinear", wanted), ("QuantExperts", wanted)}


def test_a_scheme_chooses_the_activations(with_options):
    outcome = with_options["scheme"]
    wanted, stored = (expected(outcome["folder"], "cpu", "float32", scheme)[0] for scheme in ("w4a8-int8", None))
    assert usual_error(logits_of(outcome), wanted) < usual_error(stored, wanted) / 2


@pytest.mark.parametrize("name", RANDOM)
def test_random_weights_follow_the_config(with_options, name):
    outcome = with_options[f"dummy {name}"]
    assert logits_of(outcome).isfinite().all() and RANDOM[name] in outcome["log"] and "lm_head" not in outcome["log"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("other weights", "has int4 weights, and fp8-block has e4m3 ones"),
        ("unknown option", "--additional-config: qlinear.schema is unknown"),
        ("float", "has no quantized layer. Run `qlinear quantize`"),
        ("damaged", "model.layers.1.mlp.up_proj.scales is missing"),
        ("tied", "--hf-overrides"),
        ("mixed in graphs", "model.layers.0.mlp.experts would run one expert at a time"),
        ("offloaded", "leave out --cpu-offload-gb"),
        ("streamed", "leave out --load-format sharded_state"),
        ("dummy float", "has no quantization_config"),
        ("dummy modelopt", "only the tensors of a ModelOpt checkpoint"),
    ],
)
def test_refusals(with_options, name, cause):
    assert cause in with_options[name]["error"]
