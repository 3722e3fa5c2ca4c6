"""What swapping the operands gains for FP8: the heuristic's choice against the best unswapped kernel."""

import functools
import itertools
from statistics import geometric_mean

import torch

from evals.turns import medians_in_turns
from qlinear import QuantLinear
from qlinear.bench.timing import cold_copies, microseconds, random_linear

LAYERS = {  # (N, K) of a block's layers
    "separate": {  # q, k, v, o, gate, up and down, as transformers has them
        "Llama-2-7B": [*[(4096, 4096)] * 4, *[(11008, 4096)] * 2, (4096, 11008)],
        "Mistral-7B": [*[(4096, 4096), (1024, 4096)] * 2, *[(14336, 4096)] * 2, (4096, 14336)],
    },
    "merged": {  # qkv, o, gate and up, and down, as vLLM and qlinear.accelerate have them
        "Llama-2-7B": [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)],
        "Mistral-7B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    },
}
SCHEMES = ("fp8-block", "fp8-channel")
BATCHES = (1, 4, 8, 16, 32, 48, 64)
TURNS = 3


@functools.cache
def times(scheme: str, n: int, k: int) -> dict[int, tuple[float, float]]:
    """For each M, the microseconds of the chosen kernel and of the best unswapped one."""
    layers = cold_copies(QuantLinear.from_float(random_linear(n, k), scheme))
    unswapped = [name for name in layers[0].available_kernels() if name.startswith("unswapped")]

    def compare(m: int) -> tuple[float, float]:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)

        def time_of(name: str | None) -> float:
            for layer in layers:
                layer.force_kernel(name)
            return microseconds(layers, x)

        # The least of many noisy times is too low, so the winner is timed afresh, in turns with the heuristic's choice.
        best = min(unswapped, key=time_of)
        chosen, rival = medians_in_turns([lambda: time_of(None), lambda: time_of(best)], TURNS)
        return chosen, rival

    return {m: compare(m) for m in BATCHES}


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}: the best unswapped kernel's time over the chosen one's, geometric means")
    print(f"{'':<34}" + "".join(f"{f'M={m}':>7}" for m in BATCHES) + f"{'all':>7}")
    for form, models in LAYERS.items():
        overall = []
        for scheme, (model, layers) in itertools.product(SCHEMES, models.items()):
            pairs = [times(scheme, n, k) for n, k in layers]
            means = [geometric_mean(pair[m][1] / pair[m][0] for pair in pairs) for m in BATCHES]
            overall += means
            print(f"{form:<10}{scheme:<12}{model:<12}" + "".join(f"{x:>7.3f}" for x in (*means, geometric_mean(means))))
        print(f"{form:<10}in all: {geometric_mean(overall):.3f}")
    print("\nMicroseconds, chosen/unswapped")
    shapes = sorted({shape for models in LAYERS.values() for layers in models.values() for shape in layers})
    for scheme, (n, k) in itertools.product(SCHEMES, shapes):
        print(f"{scheme:<12}{n:>6}x{k:<6}", *(f"{a:5.1f}/{b:<5.1f}" for a, b in times(scheme, n, k).values()))


if __name__ == "__main__":
    main()
