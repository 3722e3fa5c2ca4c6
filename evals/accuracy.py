"""Quantizes small models, and measures KL and lm-eval's tasks. A rerun does only what is missing."""

import argparse
import copy
import json
import re
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import qlinear
from qlinear.evaluate.divergence import divergence, logits_of
from qlinear.evaluate.local_tasks import TASKS, data_file
from qlinear.evaluate.run import run_harness

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "openai-community/gpt2")
ROWS = (  # SCHEME[:EFFORT[:self]]; without an effort, it is rounded
    *("float", "w4a16", "w4a16:fast", "w4a16:default", "w4a16:best", "w4a16:best:self"),
    *("w4a16-asym:best", "w4a8-fp8:best", "w4a8-int8:default", "fp8-block"),
    *("nvfp4", "nvfp4:default", "mxfp4", "mxfp4:default"),
)
BATCH_SIZES = {"gsm8k": 64, "lambada_openai": 64, "wikitext": 2}
WINDOWS, LENGTH, GROUP_SIZE = 16, 512, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def held_out_windows(model: str, data_dir: Path, task: str = "wikitext") -> list[list[int]]:
    """Spread evenly over WikiText-2's test text, or LAMBADA's."""
    text = data_file(data_dir, TASKS[task][1]["test"]).read_text(encoding="utf-8")
    if task != "wikitext":
        text = "\n\n".join(json.loads(line)["text"] for line in text.splitlines())
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
    starts = (index * (len(tokens) // LENGTH) // WINDOWS * LENGTH for index in range(WINDOWS))
    return [tokens[start : start + LENGTH] for start in starts]


def float_logits(model: str, windows: list[list[int]]) -> list[Tensor]:
    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return list(logits_of(original.to(DEVICE), windows))


def on_gpu(checkpoint: str | Path, windows: list[list[int]], original: list[Tensor]) -> dict[str, float]:
    """The same KL in bf16 through the kernels, plain and accelerated; and how far any one layer is from the CPU's."""
    model = qlinear.from_pretrained(checkpoint, dtype=torch.bfloat16, device_map="cuda")
    found = {
        "gpu_kl": divergence(original, logits_of(model, windows)).kl,
        "layer_error": layer_error(model, windows[0]),
    }
    qlinear.accelerate(model)
    found["accelerated_kl"] = divergence(original, (decoded_logits(model, one) for one in windows)).kl
    return found


def layer_error(model: Any, window: list[int]) -> float:
    """The largest relative L2 distance of a layer's output from the CPU's, given the same real input."""
    errors = [0.0]

    def compare(layer: Any, inputs: tuple[Tensor], y: Tensor) -> None:
        exact = copy.deepcopy(layer).cpu().forward(inputs[0].float().cpu())
        errors.append(float((y.cpu() - exact).norm() / exact.norm()))

    hooks = [one.register_forward_hook(compare) for one in model.modules() if isinstance(one, qlinear.QuantLinear)]
    next(logits_of(model, [window]))
    for hook in hooks:
        hook.remove()
    return max(errors)


@torch.no_grad()
def decoded_logits(model: Any, window: list[int]) -> Tensor:
    """The first half of the window as a prompt, and the rest one token at a time."""
    tokens, cache = torch.tensor([window[:-1]], device="cuda"), transformers.DynamicCache(config=model.config)
    pieces = [tokens[:, : LENGTH // 2], *tokens[:, LENGTH // 2 :].split(1, dim=1)]
    return torch.cat([model(piece, past_key_values=cache).logits[0] for piece in pieces]).cpu()


def measure_kernels(model: str, checkpoint: str | Path, data_dir: Path) -> dict[str, float]:
    """For the float model, that is what bf16 alone costs."""
    windows = held_out_windows(model, data_dir)
    return on_gpu(checkpoint, windows, float_logits(model, windows))


def measure_kl(model: str, folder: Path, row: str, data_dir: Path) -> dict[str, float]:
    (scheme, effort, own), started = (*row.split(":"), "", "")[:3], time.perf_counter()
    text = (own or data_file(data_dir, "wikitext*/wiki.valid.raw")) if effort else None
    size = GROUP_SIZE if scheme.startswith("w4") else None
    qlinear.quantize_checkpoint(
        model, folder, scheme, group_size=size, calibration=text, effort=effort or "default", overwrite=True
    )
    seconds = time.perf_counter() - started
    return scores(model, qlinear.from_pretrained(folder, dtype=torch.float32), data_dir) | {"seconds": seconds}


def scores(model: str, quantized: Any, data_dir: Path) -> dict[str, float]:
    """In float32, so that only the scheme rounds."""
    usual, other = (
        divergence(float_logits(model, windows), logits_of(quantized.to(DEVICE), windows))
        for windows in (held_out_windows(model, data_dir, task) for task in ("wikitext", "lambada_openai"))
    )
    return usual._asdict() | {"lambada_kl": other.kl}


def measure_task(checkpoint: str, task: str, data_dir: Path, flags: list[str]) -> dict[str, Any]:
    flags = ["--tasks", task, "--device", DEVICE, "--batch_size", str(BATCH_SIZES[task]), *flags]
    arguments = {"dtype": "bfloat16", "accelerate": task == "gsm8k"} if DEVICE == "cuda" else {"dtype": "float32"}
    return run_harness(checkpoint, flags, data_dir, arguments).results["results"][task]  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to lm-eval.", allow_abbrev=False)
    parser.add_argument("data_dir", type=Path, help="laid out as for `qlinear eval --data-dir`, with wiki.valid.raw")
    parser.add_argument("folder", type=Path, help="for the checkpoints and results.json")
    parser.add_argument("--models", nargs="+", default=MODELS, help="the tasks run on the first only")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="SCHEME[:EFFORT[:self]]")
    parser.add_argument("--kernels", action="store_true", help="also score them in bf16, on a GPU")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    args, flags = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    path = args.folder / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"

    def record(key: str, measure: Any, *arguments: Any) -> None:
        if key not in results:
            results[key] = measure(*arguments) | {"machine": machine}
            path.write_text(json.dumps(results, indent=2) + "\n")

    for index, model in enumerate(args.models):
        for row in args.rows:
            name, checkpoint = f"{Path(model).name} {row}", model
            if row != "float":
                checkpoint = args.folder / re.sub("[ :]", "-", name)
                record(f"{name} kl", measure_kl, model, checkpoint, row, args.data_dir)
            if args.kernels:
                record(f"{name} kernels", measure_kernels, model, checkpoint, args.data_dir)
            for task in args.tasks if index == 0 else ():
                record(" ".join([name, task, *flags]), measure_task, str(checkpoint), task, args.data_dir, flags)
    for key, values in results.items():
        print(f"{key:<50}", *(f"{name} {value:.4f}" for name, value in values.items() if isinstance(value, float)))


if __name__ == "__main__":
    main()
