"""Keeps a plan to kernels that add up in one order, so that a row's bits do not depend on M."""

import math
from collections.abc import Callable, Iterable, Sequence

from qlinear.kernels.families import Kernel, Order


def best_order(kernels: Iterable[Kernel], sizes: Sequence[int], estimate: Callable[[Kernel, int], float]) -> Order:
    """The order that costs the least over all the `sizes`, by the geometric mean."""
    by_order: dict[Order, list[Kernel]] = {}
    for kernel in kernels:
        if order := kernel.order:
            by_order.setdefault(order, []).append(kernel)

    def cost(order: Order) -> float:
        return sum(math.log(min(estimate(kernel, size) for kernel in by_order[order])) for size in sizes)

    return min(by_order, key=cost)


def require_row_scales(name: str, scope: str) -> None:
    if scope == "tensor":
        raise ValueError(
            f"{name} cannot be batch-invariant, since all the rows of its input share one dynamic scale. A scheme such "
            "as fp8-channel gives each its own, and keeps a checkpoint's weights as they are"
        )
