"""How the time and peak memory of quantize_checkpoint grow with a model's depth, on random weights."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import qlinear
from evals.loading import SIZES, write_case
from qlinear.offline.calibrate import EFFORTS

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_key_value_heads": 8}
WORDS = 1024


def write_model(folder: Path, sizes: dict[str, int], layers: int) -> None:
    config = transformers.LlamaConfig(**sizes | {"vocab_size": WORDS}, num_hidden_layers=layers, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: one.shape for name, one in transformers.LlamaForCausalLM(config).state_dict().items()}
    write_case(folder, config, shapes, None, "packed")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def measure(folder: Path, effort: str, samples: int | None) -> str:
    """To be run in a process of its own."""
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"overwrite": True}
    if effort != "none":
        words = torch.randint(WORDS, ((samples or EFFORTS[effort].samples) * 512,)).tolist()
        options |= {"calibration": [" ".join(map(str, words))], "effort": effort, "samples": samples}
    qlinear.quantize_checkpoint(folder, folder.with_name("out"), dry_run=True, **options)
    started = time.perf_counter()  # with the imports done
    qlinear.quantize_checkpoint(folder, folder.with_name("out"), **options)
    seconds, host = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    on_gpu = (
        f", and {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU" if torch.cuda.is_available() else ""
    )
    return f"{seconds:7.1f} s, {host:6.0f} MiB{on_gpu}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-8b", action="store_true", help="blocks of that size, not of 1024 x 2816")
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 20])
    parser.add_argument("--efforts", nargs="+", choices=["none", *EFFORTS], default=["none", "default"])
    parser.add_argument("--samples", type=int, help="windows of 512 tokens, in place of the effort's")
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads")
    # A child's peak starts at its parent's size, so the parent does none of the work.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for layers in args.layers:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch, "float")
                pool.apply(write_model, (folder, SIZES if args.llama_8b else SMALL, layers))
                for effort in args.efforts:
                    print(
                        f"{layers:>4} layers, {effort:>7}:",
                        pool.apply(measure, (folder, effort, args.samples)),
                        flush=True,
                    )


if __name__ == "__main__":
    main()
