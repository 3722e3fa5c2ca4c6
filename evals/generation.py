"""Whole-model speed through `generate`, on random weights, and what one eager call of a layer costs."""

import argparse
import copy
import functools
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import qlinear
from evals.loading import SIZES
from evals.turns import medians_in_turns
from qlinear.bench.timing import random_linear

MODELS: dict[str, dict[str, Any]] = {  # what differs from the defaults of each type's config
    "llama-8b": SIZES | {"model_type": "llama", "num_hidden_layers": 32, "max_position_embeddings": 8192},
    "smollm2-135m": {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    | {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192},
    "qwen3-30b-a3b": {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "gemma3-12b": {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360, "sliding_window": 1024}
    | {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8},
}
EXPERT_WIDTHS = {"qwen3_moe": "moe_intermediate_size", "gpt_oss": "intermediate_size"}
CALLS = 200  # of one layer, in a timing
STOCK_PATHS: dict[str, dict[str, Any]] = {  # generate's keywords
    "eager": {},
    "static": {"cache_implementation": "static", "compile_config": transformers.CompileConfig(fullgraph=True)},
}
PATHS = (*STOCK_PATHS, "accelerate")
SCHEMES = ("bf16", "w4a16", "w4a8-fp8", "w4a8-int8", "fp8-block")
PROMPT, NEW, LONG_PROMPT, LONG_CONTEXT, ROUNDS = 128, 128, 2048, 4096, 3
BATCHES = (1, 8, 32)


def random_model(name: str, scheme: str) -> Any:
    """The head stays bf16, as it does in published checkpoints, and so does gpt-oss's attention."""

    def build(**changes: int) -> Any:
        config = transformers.AutoConfig.for_model(**MODELS[name] | changes, eos_token_id=None, pad_token_id=0)
        with torch.device("cuda"):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    if scheme == "bf16":
        return build()
    if not (width := EXPERT_WIDTHS.get(MODELS[name]["model_type"])):
        qlinear.quantize_model(model := build(), scheme)
        return model
    # Copies of one block's experts, since quantizing them all would take minutes.
    qlinear.quantize_model(short := build(num_hidden_layers=1), scheme)
    model, experts = build(**{width: 8}), short.model.layers[0].mlp.experts
    if name != "gpt-oss-20b":
        qlinear.quantize_model(model, scheme, skip="experts")
    for block in model.model.layers:
        block.mlp.experts = copy.deepcopy(experts)
    return model


def seconds(run: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def generator(model: Any, batch: int = 1, prompt: int = PROMPT, new: int = NEW, **options: Any) -> Callable[[], Any]:
    tokens = torch.randint(1, model.config.vocab_size, (batch, prompt), device="cuda")
    options |= {"attention_mask": torch.ones_like(tokens), "max_new_tokens": new, "do_sample": False}
    return lambda: model.generate(tokens, **options)


def medians(*runs: Callable[[], Any]) -> list[float]:
    """Seconds, after a warm-up."""
    for run in runs:
        run()
    return medians_in_turns([functools.partial(seconds, run) for run in runs], ROUNDS)


def measure_stock(name: str, schemes: list[str], paths: list[str]) -> Iterator[dict[str, Any]]:
    """Tokens per second count the prefill's time too. A prefill is a `generate` of one token."""
    models = [random_model(name, scheme) for scheme in schemes]
    for path in paths:
        times = medians(*(generator(model, **STOCK_PATHS[path]) for model in models))
        rows = [
            {"scheme": scheme, "path": path, "tokens_per_s": NEW / one}
            for scheme, one in zip(schemes, times, strict=True)
        ]
        if path == "eager":
            times = medians(*(generator(model, prompt=LONG_PROMPT, new=1) for model in models))
            rows = [row | {"long_prefill_ms": 1e3 * one} for row, one in zip(rows, times, strict=True)]
        yield from rows


def measure_accelerated(name: str, scheme: str) -> Iterator[dict[str, Any]]:
    """With the GPU to itself, for the sake of the peak."""
    model = qlinear.accelerate(random_model(name, scheme))
    for batch in BATCHES:
        run = generator(model, batch)
        first = seconds(run)
        torch.cuda.reset_peak_memory_stats()
        (whole,) = medians(run)
        row = {"scheme": scheme, "path": "accelerate", "batch": batch, "tokens_per_s": batch * NEW / whole}
        row["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        (prefill,) = medians(generator(model, batch, new=1))
        row |= {"prefill_ms": 1e3 * prefill, "step_ms": 1e3 * (whole - prefill) / (NEW - 1), "first_call_s": first}
        if batch == 1:
            row["long_prefill_ms"] = 1e3 * medians(generator(model, prompt=LONG_PROMPT, new=1))[0]
        yield row
    whole, prefill = medians(*(generator(model, prompt=LONG_CONTEXT, new=new) for new in (NEW, 1)))
    yield {
        "scheme": scheme,
        "path": "accelerate",
        "context": LONG_CONTEXT,
        "step_ms": 1e3 * (whole - prefill) / (NEW - 1),
    }


@torch.no_grad()
def measure_layer(scheme: str) -> dict[str, float]:
    """Wall time of a 4096 x 4096 layer, called from Python again and again."""
    linear = random_linear(4096, 4096)
    layer = linear if scheme == "bf16" else qlinear.QuantLinear.from_float(linear, scheme)

    def microseconds(m: int) -> float:
        x = torch.randn(m, 4096, device="cuda", dtype=torch.bfloat16)
        return (
            1e6 / CALLS * statistics.median(seconds(lambda: all(layer(x).ndim for _ in range(CALLS))) for _ in range(5))
        )

    return {f"m{m}_us": microseconds(m) for m in (1, 16, 128, 4096)}


def show(row: dict[str, Any]) -> dict[str, Any]:
    row = {key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}
    print(*(value if isinstance(value, str) else f"{key}={value}" for key, value in row.items()), flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--paths", nargs="*", choices=PATHS, default=list(PATHS))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rows = [show({"model": "layer", "scheme": scheme} | measure_layer(scheme)) for scheme in args.schemes]
    stock = [path for path in args.paths if path in STOCK_PATHS]
    parts = [measure_stock(args.model, args.schemes, stock)] if stock else []
    parts += [measure_accelerated(args.model, scheme) for scheme in args.schemes if "accelerate" in args.paths]
    for part in parts:
        rows += [show({"model": args.model} | row) for row in part]
        torch._dynamo.reset()
        gc.collect()
    if args.json:
        args.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
