"""The real engine and the real server, through the entry point, on a GPU."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import qlinear
from qlinear.scheme import presets
from serving.cases import ENGINE_CASES, TOKENS, expected, make, needs_vllm, rounding_bound, saved, usual_error, written
from tiny_checkpoints import as_gptq, gptq_config

pytestmark = [needs_vllm, pytest.mark.gpu, pytest.mark.timeout(3000)]

ENVIRONMENT = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "OMP_NUM_THREADS": "1"}
EAGER = {"quantization": "qlinear", "dtype": "bfloat16", "enforce_eager": True}
COMPILED = EAGER | {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 4, 64]}}
IN_GRAPHS = (
    "llama-fp8-tensor",
    "moe-w4a16",
    "moe-fp8-block",
    "parts-differ",
    "gpt_oss-own-format",
    "deepseek",
    "smollm3",
)
FOR_STOCK = [
    *(f"llama-{scheme}" for scheme in presets()),
    *(f"moe-{scheme}" for scheme in presets() if scheme != "w4a8-int8"),
    *("gpt_oss-own-format", "mixed-gptq"),
]
REWRITTEN = ("first", "rewritten", "first again")  # one path and one config, and so one key in vLLM's cache of graphs


def in_engines(root, jobs, in_order=()):
    """Each job's outcome. They run side by side in several processes, but for those that must follow one another."""
    names = sorted(jobs.keys() - {*in_order}, key=lambda name: (jobs[name]["enforce_eager"], name))
    count, processes, results = max(1, os.cpu_count() // 2), {}, {}
    for index, lane in enumerate(filter(None, [*(names[start::count] for start in range(count)), in_order])):
        order = root / f"lane-{index}.json"
        order.write_text(json.dumps({"tokens": TOKENS, "jobs": {name: jobs[name] for name in lane}}, default=str))
        command = [sys.executable, Path(__file__).with_name("engine_host.py"), order]
        own = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(root / "cache")}
        processes[order] = subprocess.Popen(command, env=ENVIRONMENT | own)
    for order, process in processes.items():
        process.wait()
        results |= torch.load(f"{order}.pt")
    return {name: jobs[name] | result for name, result in results.items()}


def error_of(outcome):
    """Against from_pretrained: the worse of the prompts' and the steps'. And whether any layer quantizes its input."""
    assert "traceback" not in outcome, outcome["traceback"]
    folder, new, prompts, steps = (
        outcome.get("copy_of") or outcome.get("adapter") or outcome["folder"],
        outcome["new"],
        [],
        [],
    )
    for tokens, table in outcome["sequences"]:
        logits, quantizes_inputs = expected(folder, "cuda", outcome["dtype"], texts=[tokens])
        pair = torch.stack([table, logits.log_softmax(-1)])
        prompts.append(pair[:, :-new])
        steps.append(pair[:, -new:])
    return max(usual_error(*torch.cat(pairs, 1)) for pairs in (prompts, steps)), quantizes_inputs


@pytest.fixture(scope="module")
def with_the_flag(tmp_path_factory):
    import peft

    root = tmp_path_factory.mktemp("ours")
    jobs = {name: {"folder": make(name, root)} | (COMPILED if name in IN_GRAPHS else EAGER) for name in ENGINE_CASES}
    jobs["fp16"] = jobs["moe-w4a16-asym"] | {"dtype": "float16"}
    jobs["invariant"] = jobs["moe-w4a16"] | {"additional_config": {"qlinear": {"batch_invariant": True}}}
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(qlinear.from_pretrained(jobs["llama-w4a16"]["folder"]), lora).save_pretrained(root / "adapter")
    jobs["adapter"] = jobs["llama-w4a16"] | {"adapter": root / "adapter", "enable_lora": True}
    for name, scales in zip(REWRITTEN, (torch.float16, torch.bfloat16, torch.float16), strict=True):
        source = written(root / name, gptq_config(), as_gptq, dtype=scales).path
        jobs[name] = {"folder": root / "in use", "copy_of": source} | COMPILED
    return in_engines(root, jobs, REWRITTEN)


@pytest.mark.parametrize("name", [*ENGINE_CASES, *REWRITTEN, "fp16", "invariant", "adapter"])
def test_log_probabilities_are_those_of_from_pretrained(with_the_flag, name, record_property):
    error, quantizes_inputs = error_of(with_the_flag[name])
    record_property("error", error)
    assert error < rounding_bound(quantizes_inputs)
    assert any("Qlinear" in method for method in with_the_flag[name]["methods"])


def test_an_fp8_cache_uses_our_scales_with_the_flag_and_without(tmp_path, monkeypatch, record_property):
    monkeypatch.setattr("qlinear.offline.quantize._windows", lambda *_: torch.tensor([TOKENS]))
    saved(folder := tmp_path / "model", kv_cache="fp8", calibration=["unread"], effort="fast")
    stored, job = load_file(folder / "model.safetensors"), EAGER | {"folder": folder, "kv_cache_dtype": "fp8"}
    scales = [[float(stored[f"model.layers.{n}.self_attn.{one}_scale"]) for one in "kv"] for n in (0, 1)]
    for name, outcome in in_engines(tmp_path, {"ours": job, "stock": job | {"quantization": None}}).items():
        error, _ = error_of(outcome)
        record_property(name, error)
        assert error < rounding_bound(quantizes_inputs=True)
        torch.testing.assert_close(outcome["cache scales"], scales, rtol=2**-8, atol=0)  # vLLM may hold them as bf16


@pytest.fixture(scope="module")
def without_the_flag(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    return in_engines(root, {name: EAGER | {"folder": make(name, root), "quantization": None} for name in FOR_STOCK})


@pytest.mark.parametrize("name", FOR_STOCK)
def test_stock_vllm_serves_our_files_on_its_own_kernels(without_the_flag, name, record_property):
    error, _ = error_of(without_the_flag[name])
    record_property("error", error)
    assert error < rounding_bound(quantizes_inputs=True)  # its kernels round more in some schemes
    assert not any("Qlinear" in method for method in without_the_flag[name]["methods"])


def test_a_client_chats_with_the_server(tmp_path):
    import openai

    if not (folder := os.environ.get("QLINEAR_SERVED_MODEL")):  # the same, made beforehand
        qlinear.quantize_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", folder := tmp_path / "model", "w4a16")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"--quantization qlinear --served-model-name smol --host 127.0.0.1 --port {port} --max-model-len 512 "
    command += "--max-num-seqs 4 --gpu-memory-utilization 0.01 --kv-cache-memory-bytes 100000000"
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with (log := tmp_path / "log").open("w") as file:
        server = psutil.Popen(["vllm", "serve", folder, *command.split()], env=ENVIRONMENT, stdout=file, stderr=file)
    try:
        while "startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()[-5000:]
            time.sleep(1)
        answer = client.chat.completions.create(model="smol", messages=question, temperature=0, max_tokens=30)
    finally:
        if server.poll() is None:
            server.terminate()
            server.wait()
    print(answer.choices[0].message.content)
    assert "Paris" in answer.choices[0].message.content
    assert re.search(r"qlinear: \S+qkv_proj \(960 x 576, w4a16, groups of 64\) runs on (?!reference)", log.read_text())
    taken = float(re.search(r"Model loading took ([\d.]+) GiB", log.read_text())[1]) * 2**30
    assert taken < 1.2 * (Path(folder) / "model.safetensors").stat().st_size
