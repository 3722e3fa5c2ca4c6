"""A model's speed on the CPU, quantized and float, with all of them taking turns in one process."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers

import qlinear

PROMPTS, NEW_TOKENS, ROUNDS = (32, 128, 512), 32, 5


def seconds(model: Any, prompt: int, new: int) -> float:
    tokens = torch.arange(100, 100 + prompt)[None]
    started = time.perf_counter()
    model.generate(
        tokens, attention_mask=torch.ones_like(tokens), min_new_tokens=new, max_new_tokens=new, do_sample=False
    )
    return time.perf_counter() - started


def rates(model: Any) -> list[float]:
    """Tokens per second: of decoding, and of each prompt."""
    step = (seconds(model, 1, 1 + NEW_TOKENS) - seconds(model, 1, 1)) / NEW_TOKENS
    return [1 / step, *(prompt / seconds(model, prompt, 1) for prompt in PROMPTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--schemes", nargs="+", default=["w4a16", "w8a16", "fp8-block", "nvfp4"])
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    models = {}
    for dtype in args.dtypes:
        models[dtype] = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for scheme in args.schemes:
            qlinear.quantize_model(models.setdefault(f"{scheme} in {dtype}", copy.deepcopy(models[dtype])), scheme)
    turns = [{name: rates(model) for name, model in models.items()} for _ in range(ROUNDS)]
    print(f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads. Tokens per second:")
    print(f"{'':<24}{'decode':>8}", *(f"{prompt:>8}" for prompt in PROMPTS))
    for name in models:
        medians = map(statistics.median, zip(*(turn[name] for turn in turns), strict=True))
        print(f"{name:<24}" + " ".join(f"{rate:8.1f}" for rate in medians))


if __name__ == "__main__":
    main()
