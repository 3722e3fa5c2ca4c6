"""Runs the real engine on some folders in turn, and saves what it predicts:  python engine_host.py JOBS.json"""

import json
import shutil
import sys
import traceback
from pathlib import Path

import torch
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest

LENGTHS, NEW = (30, 5, 17), 6  # three sequences, which vLLM pads to a graph of four


def methods(model):
    found = {type(getattr(module, "quant_method", None)).__name__ for module in model.modules()}
    return sorted(found - {"NoneType", "UnquantizedEmbeddingMethod"})


def cache_scales(model):
    return [[float(one._k_scale), float(one._v_scale)] for one in model.modules() if hasattr(one, "_k_scale")]


def run(tokens, folder, copy_of=None, adapter=None, **options):
    if copy_of:
        shutil.copytree(copy_of, folder, dirs_exist_ok=True)
    small = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**25}
    llm = vllm.LLM(folder, skip_tokenizer_init=True, max_logprobs=-1, gpu_memory_utilization=0.005, **small, **options)
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=NEW, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    prompts = [{"prompt_token_ids": tokens[index : index + length]} for index, length in enumerate(LENGTHS)]
    sequences, lora = [], adapter and LoRARequest("adapter", 1, adapter)
    for output in llm.generate(prompts, sampling, lora_request=lora, use_tqdm=False):
        places = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        table = torch.tensor(
            [[place[token].logprob for token in sorted(place)] for place in places], dtype=torch.float32
        )
        sequences.append(([*output.prompt_token_ids, *output.outputs[0].token_ids][:-1], table))
    return {
        "sequences": sequences,
        "methods": llm.apply_model(methods)[0],
        "cache scales": llm.apply_model(cache_scales)[0],
        "new": NEW,
    }


if __name__ == "__main__":
    order = json.loads(Path(sys.argv[1]).read_text())
    results = {}
    for name, options in order["jobs"].items():
        try:
            results[name] = run(order["tokens"], **options)
        except Exception:
            results[name] = {"traceback": traceback.format_exc()}
        torch.save(results, f"{sys.argv[1]}.pt")
        cleanup_dist_env_and_memory()
        torch.compiler.reset()
