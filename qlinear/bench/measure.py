"""The measurements of `qlinear bench`, and the table that shows them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from qlinear.bench.experts import Sizes
from qlinear.bench.pytorch_kernels import pytorch_microseconds
from qlinear.bench.timing import cold_copies, microseconds, random_linear, size_in_bytes
from qlinear.layers.linear import QuantLinear
from qlinear.models.convert import converted_shapes
from qlinear.scheme import Scheme

HEADING = (
    f"{'scheme':<12}{'N x K':>14}{'M':>6}{'error':>9}{'us':>10}{'GB/s':>7}{'TFLOPS':>8}{'bf16 us':>10}{'speed-up':>10}"
    f"{'torch us':>10}  kernel"
)


class Row(NamedTuple):
    scheme: str
    n: int
    k: int
    m: int
    error: float  # relative L2 distance from the unquantized input times the exact dequantized weights
    microseconds: float
    gigabytes_per_second: float  # weights, input and output
    teraflops: float
    bf16_microseconds: float
    kernel: str
    pytorch_microseconds: float | None = None  # of its own kernel for the scheme

    @property
    def title(self) -> str:
        return f"N = {self.n}, K = {self.k}"

    @property
    def speedup(self) -> float:
        return self.bf16_microseconds / self.microseconds

    def __str__(self) -> str:
        rival = "-" if self.pytorch_microseconds is None else f"{self.pytorch_microseconds:.1f}"
        return (
            f"{self.scheme:<12}{f'{self.n}x{self.k}':>14}{self.m:>6}{self.error:>9.4f}{self.microseconds:>10.1f}"
            f"{self.gigabytes_per_second:>7.0f}{self.teraflops:>8.1f}{self.bf16_microseconds:>10.1f}"
            f"{self.speedup:>9.2f}x{rival:>10}  {self.kernel}"
        )


def model_shapes(name: str) -> tuple[list[tuple[int, int]], list[Sizes]]:
    """The distinct (N, K), and blocks of experts, that quantize_model would convert. Only a config is read."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        model: nn.Module = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    layers, blocks = converted_shapes(model)
    return list(dict.fromkeys(layers)), list(dict.fromkeys(map(Sizes._make, blocks)))


@torch.no_grad()
def measure(schemes: Sequence[Scheme], n: int, k: int, batches: Sequence[int], spaced: bool) -> Iterator[Row]:
    """Random weights and inputs: the time of a kernel does not depend on a model's values."""
    linear = random_linear(n, k)
    inputs = {m: torch.randn(m, k, device="cuda", dtype=torch.bfloat16) for m in batches}
    floats = cold_copies(linear)
    baselines = {m: microseconds(floats, x, spaced) for m, x in inputs.items()}
    del floats
    for scheme in schemes:
        layer = QuantLinear.from_float(linear, scheme)
        layers, weight = cold_copies(layer), layer.dequantize()
        for m, x in inputs.items():
            time, exact = microseconds(layers, x, spaced), x.float() @ weight.T
            error = float((layer(x) - exact).norm() / exact.norm())
            moved = size_in_bytes(layer) + 2 * m * (k + n)
            rates = (moved / time / 1e3, 2 * m * n * k / time / 1e6)
            rival = pytorch_microseconds(scheme, n, x, spaced)
            yield Row(scheme.name, n, k, m, error, time, *rates, baselines[m], layer.kernel_for(x), rival)
