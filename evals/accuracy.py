"""Quantizes small models, and measures KL and lm-eval's tasks. A rerun does only what is missing."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import qlinear
from qlinear.evaluate.divergence import divergence, logits_of
from qlinear.evaluate.local_tasks import TASKS, data_file
from qlinear.evaluate.run import run_harness

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "openai-community/gpt2")
ROWS = {  # name: (scheme, whether calibrated)
    "w4a16-rounded": ("w4a16", False),
    "w4a16": ("w4a16", True),
    "w4a16-asym": ("w4a16-asym", True),
    "w4a8-fp8": ("w4a8-fp8", True),
    "w4a8-int8": ("w4a8-int8", True),
    "fp8-block": ("fp8-block", False),
}
WINDOWS, LENGTH, GROUP_SIZE = 16, 512, 64


def held_out_windows(model: str, data_dir: Path) -> list[list[int]]:
    """Spread evenly over WikiText-2's test text."""
    text = data_file(data_dir, TASKS["wikitext"][1]["test"]).read_text(encoding="utf-8")
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids
    starts = (index * (len(tokens) // LENGTH) // WINDOWS * LENGTH for index in range(WINDOWS))
    return [tokens[start : start + LENGTH] for start in starts]


def measure_kl(model: str, folder: Path, row: str, data_dir: Path) -> dict[str, float]:
    (scheme, calibrated), started = ROWS[row], time.perf_counter()
    text = data_file(data_dir, "wikitext*/wiki.valid.raw") if calibrated else None
    size = GROUP_SIZE if scheme.startswith("w4") else None
    qlinear.quantize_checkpoint(model, folder, scheme, group_size=size, calibration=text, overwrite=True)
    seconds, windows = time.perf_counter() - started, held_out_windows(model, data_dir)

    original = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference = qlinear.from_pretrained(folder, dtype=torch.float32)  # on the CPU, so on the PyTorch reference
    found = divergence(logits_of(original, windows), logits_of(reference, windows))._asdict() | {"seconds": seconds}
    if torch.cuda.is_available():
        fused = qlinear.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
        found["kernels_from_reference"] = divergence(logits_of(reference, windows), logits_of(fused, windows)).kl
    return found


def measure_task(checkpoint: str, task: str, data_dir: Path, flags: list[str]) -> dict[str, Any]:
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    flags = ["--tasks", task, "--device", device, "--batch_size", "auto", "--max_batch_size", "256", *flags]
    return run_harness(checkpoint, flags, data_dir, {"dtype": dtype}).results["results"][task]  # type: ignore[no-any-return]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to lm-eval.", allow_abbrev=False)
    parser.add_argument("data_dir", type=Path, help="laid out as for `qlinear eval --data-dir`, with wiki.valid.raw")
    parser.add_argument("folder", type=Path, help="for the checkpoints and results.json")
    parser.add_argument("--models", nargs="+", default=MODELS, help="the tasks run on the first only")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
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
        short = Path(model).name
        folders = {row: args.folder / f"{short}-{row}" for row in args.rows}
        for row, folder in folders.items():
            record(f"{short} {row} kl", measure_kl, model, folder, row, args.data_dir)
        for row, checkpoint in ({"float": model} | folders).items() if index == 0 else ():
            for task in args.tasks:
                record(f"{short} {row} {task}", measure_task, str(checkpoint), task, args.data_dir, flags)
    for key, values in results.items():
        print(f"{key:<50}", *(f"{name} {value:.4f}" for name, value in values.items() if isinstance(value, float)))


if __name__ == "__main__":
    main()
