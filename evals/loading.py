"""Time and peak memory of loading a model of Llama-3 8B's shape, with random weights, and of running it once."""

import argparse
import gc
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor

import qlinear
from qlinear.checkpoints.folders import staged, weight_files
from qlinear.checkpoints.packed import packed_settings
from qlinear.checkpoints.registry import stored_tensors, write_in
from qlinear.checkpoints.write import write_shards
from qlinear.formats.base import Writer
from qlinear.kernels.packed import PackedLayer

SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
CASES = {  # name: (the scheme in the files, their format, the scheme to load with)
    "compressed-tensors-w4a16": ("w4a16", "compressed-tensors", None),
    "packed-w4a16": ("w4a16", "packed", None),
    "compressed-tensors-fp8-block": ("fp8-block", "compressed-tensors", None),
    "bf16-to-w4a16": (None, "packed", "w4a16"),
}


def noise(*shape: int) -> Tensor:
    """A small random block, repeated: the values do not matter, and drawing them all takes minutes."""
    block = torch.randn(min(128, shape[0]), *shape[1:]).mul(0.02).bfloat16()
    return block.repeat(shape[0] // len(block), *[1] * len(shape[1:]))


def random_layer(n: int, k: int, scheme: str) -> PackedLayer:
    if scheme == "w4a16":
        values, scales = (noise(n, k) * 100).clamp(-8, 7).to(torch.int8), torch.full((n, k // 128), 0.01).bfloat16()
    else:
        values, scales = (noise(n, k) * 1000).to(torch.float8_e4m3fn), torch.full((n // 128, k // 128), 0.001)
    layer = qlinear.QuantLinear.from_quantized(values, scales, scheme=scheme)
    return PackedLayer(layer.packed, layer.scheme)


def write_case(target: Path, config: Any, shapes: dict[str, torch.Size], scheme: str | None, save_format: str) -> None:
    def tensors(writer: Writer | None) -> Iterator[tuple[str, Tensor]]:
        made: dict[torch.Size, dict[str, Tensor]] = {}
        for name, shape in shapes.items():
            if shape not in made:
                if scheme and "_proj" in name:
                    made[shape] = stored_tensors(writer, "", random_layer(shape[0], shape[1], scheme))
                else:
                    made[shape] = {".weight": noise(*shape)}
            yield from ((name.removesuffix(".weight") + suffix, one.clone()) for suffix, one in made[shape].items())

    def write(writer: Writer | None) -> None:
        with staged(target, lambda _: weight_files(target)) as folder:
            write_shards(folder, tensors(writer))
            settings = writer.settings(["lm_head"], {}) if writer else packed_settings() if scheme else None
            (folder / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": settings}))

    if not target.exists():
        write_in(save_format, write)


def write_cases(folder: Path, layers: int) -> None:
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=layers, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: one.shape for name, one in transformers.LlamaForCausalLM(config).state_dict().items()}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: write_case(folder / name, config, shapes, *CASES[name][:2]), CASES))


@torch.no_grad()
def measure(path: Path, scheme: str | None, device: str) -> dict[str, float]:
    """GiB and seconds. Host memory is what the process gains, sampled every 5 ms."""
    gc.collect()
    torch.cuda.empty_cache()
    if on_gpu := device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    before, reserved, started = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), time.perf_counter()
    model = qlinear.from_pretrained(path, scheme, device_map=device, skip=["lm_head"] if scheme else ())
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    done.set()
    if not model(torch.ones(1, 8, dtype=torch.long, device=device)).logits.isfinite().all():
        raise RuntimeError(f"{path} gives logits that are not finite")
    sizes = {
        "final": sum(tensor.nbytes for tensor in model.state_dict().values()),
        "gpu_peak": torch.cuda.max_memory_allocated() - before,
        "gpu_reserved": torch.cuda.max_memory_reserved() - reserved,
        "host_peak": max(resident) - resident[0],
    }
    return {"seconds": round(seconds, 2)} | {key: round(size / 2**30, 3) for key, size in sizes.items()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for 35 GiB of checkpoints, which a later run reuses")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows")
    args = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    folder = args.folder / f"{args.layers}-layers"
    write_cases(folder, args.layers)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if device == "cuda" else device}
    for name, (*_, scheme) in CASES.items():
        result[name] = measure(folder / name, scheme, device)
        print(f"{name:<30}", result[name], flush=True)
        if args.json:
            args.json.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
