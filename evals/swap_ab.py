"""What swapping the operands gains for FP8: the heuristic's choice against the best unswapped kernel."""

import statistics

import torch

from qlinear import QuantLinear
from qlinear.bench.timing import cold_copies, microseconds, random_linear

LAYERS = {  # (N, K) of qkv, o, gate and up, down
    "Llama-2-7B": ((12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008)),
    "Mistral-7B": ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
}
BATCHES = (1, 4, 8, 16, 32, 48, 64)


def speedups(scheme: str, n: int, k: int) -> list[float]:
    layers = cold_copies(QuantLinear.from_float(random_linear(n, k), scheme))
    inputs = [torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for m in BATCHES]

    def times(kernel: str | None) -> list[float]:
        for layer in layers:
            layer.force_kernel(kernel)
        return [microseconds(layers, x) for x in inputs]

    unswapped = [times(name) for name in layers[0].available_kernels() if name.startswith("unswapped")]
    return [min(others) / chosen for chosen, *others in zip(times(None), *unswapped, strict=True)]


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}: the best unswapped kernel's time over the chosen one's, geometric means")
    print(f"{'':<24}" + "".join(f"{f'M={m}':>7}" for m in BATCHES) + f"{'all':>7}")
    for scheme in ("fp8-block", "fp8-channel"):
        for model, layers in LAYERS.items():
            by_batch = map(statistics.geometric_mean, zip(*(speedups(scheme, n, k) for n, k in layers), strict=True))
            means = list(by_batch)
            print(
                f"{scheme:<12}{model:<12}"
                + "".join(f"{mean:>7.2f}" for mean in (*means, statistics.geometric_mean(means)))
            )


if __name__ == "__main__":
    main()
