"""Quantizes a small chat model, lets it write, and prints its size, its speed and the kernels that ran."""

import argparse
import time
from collections import defaultdict
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qlinear
from qlinear.cli.generate import encode_prompt

GPU_TOKENS, CPU_TOKENS = 96, 24


def generate(model: Any, prompt: Any, tokens: int) -> tuple[torch.Tensor, float]:
    """The new tokens, and how many came per second."""
    started = time.perf_counter()
    new = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, prompt["input_ids"].shape[1] :].cpu()
    return new, len(new) / (time.perf_counter() - started)


def warm_up(model: Any, prompt: Any) -> dict[tuple[int, str], set[str]]:
    """Generates two tokens, and returns the layer shapes that each (M, kernel) served."""
    served: dict[tuple[int, str], set[str]] = defaultdict(set)

    def record(layer: Any, inputs: tuple[torch.Tensor]) -> None:
        (x,) = inputs
        served[x[..., 0].numel(), layer.kernel_for(x)].add(f"{layer.out_features}x{layer.in_features}")

    layers = [module for module in model.modules() if isinstance(module, qlinear.QuantLinear)]
    hooks = [layer.register_forward_pre_hook(record) for layer in layers]
    generate(model, prompt, 2)
    for hook in hooks:
        hook.remove()
    return served


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--group-size", type=int, help="default: the preset's")
    parser.add_argument("--prompt", default="Explain in two sentences why the sky is blue.")
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device, dtype, tokens = ("cuda", torch.bfloat16, GPU_TOKENS) if on_gpu else ("cpu", torch.float32, CPU_TOKENS)
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name()}.")
    else:
        print("No CUDA GPU: running on the CPU's kernels.")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    prompt = encode_prompt(tokenizer, args.prompt).to(device)

    generate(model, prompt, tokens)  # attention prepares itself anew for each length
    _, float_speed = generate(model, prompt, tokens)
    print(qlinear.quantize_model(model, args.scheme, group_size=args.group_size))
    served = warm_up(model, prompt)
    if on_gpu:
        generate(model, prompt, tokens)
        _, eager_speed = generate(model, prompt, tokens)
        generate(qlinear.accelerate(model), prompt, tokens)
    answer, speed = generate(model, prompt, tokens)

    print(f"\n> {args.prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
    stages = f"{eager_speed:.1f} quantized, {speed:.1f} after accelerate" if on_gpu else f"{speed:.1f} quantized"
    print(f"Tokens per second at batch 1: {float_speed:.1f} float, {stages}")
    print("Kernels, before any merging:")
    for (m, kernel), shapes in sorted(served.items()):
        print(f"  M={m:<4} {kernel:<24} {', '.join(sorted(shapes))}")


if __name__ == "__main__":
    main()
