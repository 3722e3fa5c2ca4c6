"""Times a whole block of experts, from the tokens and their routing to the weighted sum."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qlinear.bench.timing import COLD_CACHES, LEAST_CALLS, microseconds, random_linear
from qlinear.layers.experts import QuantExperts
from qlinear.layers.linear import QuantLinear
from qlinear.scheme import Scheme

DISTINCT = 3  # experts with weights of their own. The rest are copies, which take as long
HEADING = (
    f"{'scheme':<12}{'E x top-k x hidden x inner':>27}{'M':>7}{'error':>9}{'us':>10}{'GB/s':>7}{'TFLOPS':>8}"
    f"{'bf16 us':>10}{'speed-up':>10}  kernels"
)

Routing = tuple[Tensor, Tensor]  # the index and the weights
Block = Callable[[Tensor, Tensor, Tensor], Tensor]


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Row(NamedTuple):
    scheme: str
    sizes: Sizes
    m: int
    error: float  # relative L2 distance from float32 arithmetic on the exact dequantized weights
    microseconds: float
    gigabytes_per_second: float  # the weights of the experts that had tokens
    teraflops: float
    bf16_microseconds: float | None  # on PyTorch's grouped kernel
    kernels: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"experts: {self.sizes}"

    @property
    def speedup(self) -> float:
        return (self.bf16_microseconds or math.nan) / self.microseconds

    def __str__(self) -> str:
        floats = self.bf16_microseconds
        rival = f"{'-':>10}" * 2 if floats is None else f"{floats:>10.1f}{self.speedup:>9.2f}x"
        return (
            f"{self.scheme:<12}{self.sizes!s:>27}{self.m:>7}{self.error:>9.4f}{self.microseconds:>10.1f}"
            f"{self.gigabytes_per_second:>7.0f}{self.teraflops:>8.1f}{rival}  {', '.join(self.kernels)}"
        )


def random_blocks(sizes: Sizes, scheme: str | Scheme) -> list[QuantExperts]:
    """As many as it takes to push each other out of L2."""
    shapes = dict.fromkeys(("gate_proj", "up_proj"), (sizes.inner, sizes.hidden)) | {"down_proj": sizes[2:]}
    made = {
        name: [QuantLinear.from_float(random_linear(*shape), scheme) for _ in range(DISTINCT)]
        for name, shape in shapes.items()
    }

    def block() -> QuantExperts:
        layers = {f"{e}.{name}": made[name][e % DISTINCT] for e in range(sizes.experts) for name in shapes}
        return QuantExperts(
            {name: QuantLinear(one.packed, one.scheme, None, torch.bfloat16) for name, one in layers.items()}
        )

    first = block()
    return [first, *(block() for _ in range(_copies(_size_in_bytes(first)) - 1))]


def random_routings(sizes: Sizes, tokens: int) -> list[Routing]:
    """Uniform choices. With few tokens, each call moves on to other experts, so that theirs are cold."""
    calls, routings = LEAST_CALLS if tokens <= 128 else 2, []
    for call in range(max(calls, min(64, sizes.experts // (tokens * sizes.top_k)))):
        scores, index = torch.rand(tokens, sizes.experts, device="cuda").topk(sizes.top_k)
        used, ranks = index.unique(return_inverse=True)
        routings.append(((ranks + call * len(used)) % sizes.experts, scores.softmax(1)))
    return routings


def block_microseconds(blocks: Sequence[Block], x: Tensor, routings: Sequence[Routing], spaced: bool = False) -> float:
    calls = [functools.partial(_routed, block, routing) for routing in routings for block in blocks]
    return microseconds(calls, x, spaced)


@torch.no_grad()
def measure(schemes: Sequence[Scheme], sizes: Sizes, batches: Sequence[int], spaced: bool) -> Iterator[Row]:
    inputs = {m: torch.randn(m, sizes.hidden, device="cuda", dtype=torch.bfloat16) for m in batches}
    routings, floats = {m: random_routings(sizes, m) for m in batches}, _bf16_blocks(sizes)
    baselines = {m: block_microseconds(floats, x, routings[m], spaced) for m, x in inputs.items() if floats}
    del floats
    for scheme in schemes:
        blocks = random_blocks(sizes, scheme)
        for m, x in inputs.items():
            time, exact = block_microseconds(blocks, x, routings[m], spaced), _exact(blocks[0], x, *routings[m][0])
            error = float((blocks[0](x, *routings[m][0]) - exact).norm() / exact.norm())
            touched = sum(len(index.unique()) for index, _ in routings[m]) / len(routings[m]) / sizes.experts
            operations = 6 * m * sizes.top_k * sizes.hidden * sizes.inner
            rates = touched * _size_in_bytes(blocks[0]) / time / 1e3, operations / time / 1e6
            yield Row(
                scheme.name, sizes, m, error, time, *rates, baselines.get(m), blocks[0].kernels_for(m * sizes.top_k)
            )


def _routed(block: Block, routing: Routing, x: Tensor) -> Tensor:
    return block(x, *routing)


def _size_in_bytes(block: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in block.buffers())


def _copies(size: int) -> int:
    return min(16, -(-COLD_CACHES * int(torch.cuda.get_device_properties().L2_cache_size) // size))


def _exact(block: QuantExperts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    y = torch.zeros_like(x, dtype=torch.float32)
    for kind in range(min(DISTINCT, block.num_experts)):
        gate, up, down = (layer.dequantize() for layer in block.get_submodule(str(kind)).children())  # type: ignore[operator]
        inner = nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)
        y += inner @ down.T * weights.where(index % DISTINCT == kind, 0).sum(1, keepdim=True)
    return y


def _bf16_blocks(sizes: Sizes) -> list[Block]:
    """None where PyTorch's grouped product would wait for the device, or refuse the widths."""
    count, top_k, hidden, inner = sizes
    if torch.cuda.get_device_capability()[0] not in (9, 10) or hidden % 8 or inner % 8 or count >= 1024:
        return []
    names = torch.arange(count, device="cuda")

    def block(first: Tensor, down: Tensor, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        experts, order = index.flatten().sort()
        ends = torch.searchsorted(experts, names, right=True, out_int32=True)
        gate, up = nn.functional.grouped_mm(x[order // top_k], first.mT, offs=ends).chunk(2, 1)
        y = nn.functional.grouped_mm(nn.functional.silu(gate) * up, down.mT, offs=ends)
        return (weights.to(y.dtype)[:, None] @ y[order.argsort()].view(len(x), top_k, hidden))[:, 0]

    def stack(n: int, k: int) -> Tensor:
        return torch.empty(count, n, k, device="cuda", dtype=torch.bfloat16).normal_(std=k**-0.5)

    copies = range(_copies(6 * count * hidden * inner))
    return [functools.partial(block, stack(2 * inner, hidden), stack(hidden, inner)) for _ in copies]
