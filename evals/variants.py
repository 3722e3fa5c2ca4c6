"""What a layer's options, ragged sizes and odd batches cost, against the plain case beside them."""

import functools
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import torch

from evals.turns import medians_in_turns
from qlinear import QuantLinear
from qlinear.bench.experts import Sizes, block_microseconds, random_blocks, random_routings
from qlinear.bench.timing import cold_copies, microseconds, size_in_bytes
from qlinear.scheme import load_scheme

LAYERS = ((4096, 4096), (14336, 4096), (5120, 13824))
REGIMES = {"decode": (1, 16), "batch": (64, 256), "prefill": (2048,)}
INT4_VARIANTS: dict[str, dict[str, Any]] = {
    "zero points": {"zeros": True},
    "groups of 64": {"group_size": 64},
    "groups of 32": {"group_size": 32},
    "act-order": {"act_order": True},
}
VARIANTS: dict[str, dict[str, Any]] = {
    "fp16": {"dtype": torch.float16},
    "ragged": {"trim": 40},
    "invariant": {"batch_invariant": True},
}
NEIGHBOURS = ((17, 24), (33, 40), (65, 96), (129, 160), (257, 288), (1025, 1088), (4095, 4096))
BLOCKS = (Sizes(128, 8, 2048, 768), Sizes(32, 4, 2880, 2880))  # Qwen3-30B-A3B and gpt-oss-20b
TURNS = 5  # one timing can be a tenth off


def random_layer(
    scheme: str,
    n: int,
    k: int,
    dtype: torch.dtype = torch.bfloat16,
    trim: int = 0,
    zeros: bool = False,
    act_order: bool = False,
    batch_invariant: bool = False,
    **options: int,
) -> QuantLinear:
    """`trim` comes off both N and K."""
    n, k, preset = n - trim, k - trim, load_scheme(scheme, **options)
    values = 2.5 * torch.randn(n, k, device="cuda")
    values = (values.round().clamp(-8, 7) if preset.weights.is_integer else 20 * values).to(preset.weights.dtype)
    shape = -(-n // preset.block_rows), -(-k // preset.group_size) if preset.group_size > 0 else 1
    scales = ((torch.rand(shape, device="cuda") + 0.5) / 1000).to(dtype)
    points = torch.randint(-2, 2, shape, device="cuda", dtype=torch.int8) if zeros else None
    g_idx = torch.randperm(k, device="cuda") // preset.group_size if act_order else None
    return QuantLinear.from_quantized(
        values, scales, points, scheme=preset, g_idx=g_idx, batch_invariant=batch_invariant
    )


def timer(layers: list[QuantLinear], m: int) -> Callable[[], float]:
    x = torch.randn(m, layers[0].in_features, device="cuda", dtype=layers[0].weight.dtype)
    return functools.partial(microseconds, layers, x)


def time_ratio(varied: Callable[[], float], usual: Callable[[], float]) -> float:
    varied_time, usual_time = medians_in_turns([varied, usual], TURNS)
    return varied_time / usual_time


def show_variants(scheme: str) -> None:
    plain = [cold_copies(random_layer(scheme, n, k)) for n, k in LAYERS]
    for name, options in (VARIANTS | (INT4_VARIANTS if scheme.startswith("w4") else {})).items():
        pairs = list(zip((cold_copies(random_layer(scheme, n, k, **options)) for n, k in LAYERS), plain, strict=True))
        ratios = [geometric_mean(size_in_bytes(varied[0]) / size_in_bytes(usual[0]) for varied, usual in pairs)]
        ratios += [
            geometric_mean(time_ratio(timer(varied, m), timer(usual, m)) for varied, usual in pairs for m in batches)
            for batches in REGIMES.values()
        ]
        print(f"{scheme:<12}{name:<14}" + "".join(f"{ratio:>9.2f}" for ratio in ratios), flush=True)


def show_invariant_experts(scheme: str) -> None:
    ratios: dict[str, list[float]] = {regime: [] for regime in REGIMES}
    for sizes in BLOCKS:
        varied, usual = random_blocks(sizes, scheme), random_blocks(sizes, scheme)
        for block in varied:
            block.batch_invariant = True
        for regime, batches in REGIMES.items():
            for m in batches:
                inputs = torch.randn(m, sizes.hidden, device="cuda", dtype=torch.bfloat16), random_routings(sizes, m)
                timers = (functools.partial(block_microseconds, blocks, *inputs) for blocks in (varied, usual))
                ratios[regime].append(time_ratio(*timers))
    means = "".join(f"{geometric_mean(some):>9.2f}" for some in ratios.values())
    print(f"{scheme:<12}{'invariant experts':<23}{means}", flush=True)


def show_neighbours(scheme: str) -> None:
    plain = [cold_copies(random_layer(scheme, n, k)) for n, k in LAYERS]
    ratios = (
        geometric_mean(time_ratio(timer(one, odd), timer(one, even)) for one in plain) for odd, even in NEIGHBOURS
    )
    print(f"{scheme:<12}" + "".join(f"{ratio:>11.2f}" for ratio in ratios), flush=True)


@torch.no_grad()
def main() -> None:
    schemes = ("w4a16", "w4a8-fp8", "w4a8-int8", "fp8-block", "fp8-channel")
    print(f"{torch.cuda.get_device_name()}: each variant over the preset in bf16, geometric means")
    print(f"{'':<26}" + "".join(f"{name:>9}" for name in ("bytes", *REGIMES)))
    for scheme in schemes:
        show_variants(scheme)
        show_invariant_experts(scheme)
    print(f"\n{'Time at M':<12}" + "".join(f"{f'{odd}/{even}':>11}" for odd, even in NEIGHBOURS))
    for scheme in schemes:
        show_neighbours(scheme)


if __name__ == "__main__":
    main()
